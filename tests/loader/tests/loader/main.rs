//! The loader as its users meet it.

mod cached;
mod collate;
mod deaths;
mod devices;
mod engine;
mod event_loops;
mod failures;
mod files;
mod lifetime;
mod logs;
mod order;
mod prefetch_epochs;
mod releases;
mod resume;
mod streams;
mod support;
