//! The loader, and the datasets and samplers that C gives it.

mod saved;

mod callbacks;

mod dataset;

mod sampler;

mod options;

mod start;

mod running;

mod stats;
