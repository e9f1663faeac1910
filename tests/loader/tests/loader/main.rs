//! The loader as its users meet it.

mod cached;
mod collate;
mod deaths;
mod devices;
mod engine;
mod failures;
mod files;
mod lifetime;
mod logs;
mod order;
mod releases;
mod resume;
mod streams;
mod support;
