//! The environment variables that configure a simulated process.

use std::env;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use crate::profile::{Facts, Profile, base_name};

pub struct Settings {
    pub facts: Facts,
    pub reports: Option<PathBuf>,
    pub faults: Vec<Fault>,
    pub device_bytes: usize,
    pub polls: u32,
    pub poll_time: Duration,
    pub late_pageable: bool,
    missing: Vec<String>,
}

/// One rule of `CUDA_SIM_FAULTS`.
pub struct Fault {
    /// An entry point's base name, or `*`.
    pub call: String,
    pub effect: Effect,
    pub calls: std::ops::RangeInclusive<u64>,
}

#[derive(Clone, Copy)]
pub enum Effect {
    Return(i32),
    Sleep(Duration),
}

impl Settings {
    /// Reads the environment. `exports` is as for `Profile::missing_symbols`.
    pub fn read(exports: &str) -> Self {
        let profile = setting("CUDA_SIM_PROFILE", Profile::named).unwrap_or(Profile::Discrete);
        let mut facts = profile.facts();
        facts.pin_budget = setting("CUDA_SIM_PIN_BUDGET", number).unwrap_or(facts.pin_budget);
        let mut missing: Vec<String> = profile.missing_symbols(exports).map(String::from).collect();
        missing.extend(items(&env::var("CUDA_SIM_MISSING").unwrap_or_default()).map(String::from));
        let faults = |text: &str| {
            items(text)
                .map(|rule| Fault::parse(rule, exports))
                .collect()
        };
        let is_late = |text: &str| ["early", "late"].contains(&text).then_some(text == "late");
        Self {
            facts,
            reports: env::var_os("CUDA_SIM_REPORTS").map(PathBuf::from),
            faults: setting("CUDA_SIM_FAULTS", faults).unwrap_or_default(),
            device_bytes: setting("CUDA_SIM_DEVICE_BYTES", number).unwrap_or(8 << 30),
            polls: setting("CUDA_SIM_POLLS", number).unwrap_or(3),
            poll_time: Duration::from_millis(setting("CUDA_SIM_POLL_MS", number).unwrap_or(2)),
            late_pageable: setting("CUDA_SIM_PAGEABLE", is_late).unwrap_or(false),
            missing,
        }
    }

    pub fn is_missing(&self, symbol: &str) -> bool {
        self.missing
            .iter()
            .any(|name| name == symbol || name == base_name(symbol))
    }

    /// The machine's devices in the order of this process's ordinals.
    pub fn visible_devices(&self) -> Vec<usize> {
        let facts = &self.facts;
        let mut visible = Vec::new();
        match env::var("CUDA_VISIBLE_DEVICES") {
            Err(_) => visible.extend(0..facts.devices),
            Ok(list) => {
                for device in list
                    .split(',')
                    .map_while(|item| find_device(facts, item.trim()))
                {
                    if visible.contains(&device) {
                        return Vec::new();
                    }
                    visible.push(device);
                }
            }
        }
        if facts.mig {
            visible.truncate(1);
        }
        visible
    }
}

fn find_device(facts: &Facts, item: &str) -> Option<usize> {
    if item.starts_with("GPU-") || item.starts_with("MIG-") {
        let mut matches =
            (0..facts.devices).filter(|&device| facts.uuid_text(device).starts_with(item));
        return matches.next().filter(|_| matches.next().is_none());
    }
    let digits = item.split(|letter: char| !letter.is_ascii_digit()).next()?;
    number(digits).filter(|&index| index < facts.gpus())
}

impl Fault {
    fn parse(rule: &str, exports: &str) -> Option<Self> {
        let (call, rest) = rule.split_once('=')?;
        let call = base_name(call);
        let (effect, when) = rest.split_once('@').unwrap_or((rest, "1+"));
        let effect = match effect.strip_suffix("ms") {
            Some(time) => Effect::Sleep(Duration::from_millis(number(time)?)),
            None => Effect::Return(number(effect)?),
        };
        let calls = match when.strip_suffix('+') {
            Some(first) => number(first)?..=u64::MAX,
            None => number(when)?..=number(when)?,
        };
        let known = call == "*"
            || exports
                .split([',', '@'])
                .any(|export| base_name(export) == call);
        known.then(|| Self {
            call: call.to_owned(),
            effect,
            calls,
        })
    }
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').filter(|item| !item.is_empty())
}

fn number<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok()
}

/// A mistyped setting would let a test pass without testing, so it ends the process.
fn setting<T>(name: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
    let text = env::var(name).ok().filter(|text| !text.is_empty())?;
    Some(parse(&text).unwrap_or_else(|| {
        eprintln!("sim-cuda: cannot understand {name}={text}");
        std::process::abort()
    }))
}
