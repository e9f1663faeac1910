//! The other process in a test: `loader-actor ROLE SPEC [ARGUMENT]`.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use loader_tests::{Counter, Numbers, Seen, Spec, number};
use pinlane_loader::{
    DatasetResult, Loader, OnWorkerDeath, Shard, State, is_worker, serve, serve_with,
};
use test_support::eventually;

fn work(spec: Spec) -> DatasetResult {
    let Err(error) = match spec.is_stream {
        true => serve(Counter(spec, 0)),
        false => serve(Numbers(spec, 0)),
    };
    Err(error.into())
}

fn main() -> DatasetResult {
    let args: Vec<String> = std::env::args().collect();
    let mut spec: Spec = serde_json::from_str(&args[2])?;
    let builder = Loader::builder().batch_size(4);
    match &args[1][..] {
        "worker" => work(spec)?,
        // As a shell script that has more to do after its worker.
        "linger" => {
            let mut worker = std::process::Command::new(std::env::current_exe()?);
            worker.args(["worker", &args[2]]).status()?;
            std::thread::sleep(test_support::PATIENCE);
        }
        "sleep" => std::thread::sleep(test_support::PATIENCE),
        "exit" => std::process::exit(3),
        // As in another network namespace, where the channel's name means nothing.
        "astray" => {
            let address = std::env::var("PINLANE_WORKER")? + "-elsewhere";
            // SAFETY: there is no other thread.
            unsafe { std::env::set_var("PINLANE_WORKER", address) };
            work(spec)?;
        }
        "fail-to-build" => match serve_with::<_, Numbers>(|| Err("no such shard".into()))? {},
        // All workers but the first fail while the file `broken` exists.
        "fail-to-rebuild" => match serve_with(|| {
            let file = |name| Path::new(&args[3]).join(name);
            match File::create_new(file("first")).is_ok() || !file("broken").exists() {
                true => Ok(Numbers(spec, 0)),
                false => Err("the share is not mounted".into()),
            }
        })? {},
        "disagree" => {
            spec.len += usize::from(File::create_new(&args[3]).is_ok());
            work(spec)?;
        }
        "forget-to-serve" => drop(builder.processes(2)?),
        "build-for-ever" if is_worker() => match serve_with(|| {
            println!("{}", std::process::id());
            eventually(|| Path::new(&args[3]).exists());
            Ok(Numbers(spec, 0))
        })? {},
        "serve-late" if is_worker() => {
            println!("{}", std::process::id());
            eventually(|| Path::new(&args[3]).exists());
            work(spec)?;
        }
        "build-for-ever" | "serve-late" => drop(builder.processes(2)?),
        _ if is_worker() => work(spec)?,
        // Prints its workers' process ids, and then waits for the end of its input.
        "idle" => {
            let mut loader = builder.processes(2)?;
            for batch in loader.epoch(0).take(2) {
                println!("{}", number(&batch?, "pid"));
            }
            std::io::stdin().read_to_end(&mut Vec::new())?;
        }
        // Leaves its directory once the workers have started, and prints an epoch's batches.
        "wander" => {
            let mut loader = builder
                .on_worker_death(OnWorkerDeath::Respawn)
                .processes(1)?;
            std::env::set_current_dir(&args[3])?;
            for batch in loader.epoch(0) {
                println!("{}", serde_json::to_string(&Seen::of(&batch?))?);
            }
        }
        // Prints the batches up to the end of epoch 1, from the state given if there is one.
        "train" => {
            let builder = builder.shuffle(true).shard(Shard::from_env()?);
            let mut loader = builder.processes(3)?;
            if let Some(state) = args.get(3) {
                loader.load_state(&State::from_json(state)?)?;
            }
            for epoch in loader.current_epoch()..2 {
                for batch in loader.epoch(epoch) {
                    println!("{}", serde_json::to_string(&Seen::of(&batch?))?);
                }
            }
        }
        role => return Err(format!("no role {role}").into()),
    }
    Ok(())
}
