"""A learner sends its weights to actors, and takes their episodes from a queue.

The task is a toy: an agent sees one of four cues, and is rewarded for the action of that number.
"""

import multiprocessing
import os
import queue
from contextlib import suppress

import torch

import pinlane

ACTORS, CUES, STEPS, UPDATES = 2, 4, 64, 100


def make_policy() -> torch.nn.Module:
    return torch.nn.Embedding(CUES, CUES)


def act(name: str, episodes: pinlane.Queue, seed: int) -> None:
    torch.manual_seed(seed)
    policy = make_policy().requires_grad_(False)
    # `load_state_dict` only reads the weights, so they need no private copy.
    with pinlane.Subscriber(name, latest=True, read_only=True) as weights:
        policy.load_state_dict(weights.recv())
        with suppress(pinlane.ClosedError):  # The learner has finished.
            while True:
                cues = torch.randint(CUES, (STEPS,))
                actions = torch.distributions.Categorical(logits=policy(cues)).sample()
                with suppress(queue.Full):
                    episodes.put((cues, actions, (actions == cues).float()), timeout=0.1)
                with suppress(TimeoutError):
                    policy.load_state_dict(weights.recv(timeout=0))


def main() -> None:
    name, episodes = f"weights-{os.getpid()}", pinlane.Queue(maxsize=4)
    actors = [
        multiprocessing.Process(target=act, args=(name, episodes, seed), daemon=True)
        for seed in range(ACTORS)
    ]
    for actor in actors:
        actor.start()

    torch.manual_seed(ACTORS)
    policy = make_policy()
    optimizer = torch.optim.SGD(policy.parameters(), lr=4)
    with pinlane.Publisher(name) as weights:
        weights.wait_for_subscribers(ACTORS)
        for _ in range(UPDATES):
            weights.send(policy.state_dict())
            cues, actions, rewards = episodes.get()
            choices = torch.distributions.Categorical(logits=policy(cues))
            optimizer.zero_grad()
            (-choices.log_prob(actions) * rewards).mean().backward()
            optimizer.step()
    for actor in actors:
        actor.join()
    print(f"expected reward: {policy(torch.arange(CUES)).softmax(1).diagonal().mean():.2f}")
    print(f"exit codes of the actors: {[actor.exitcode for actor in actors]}")


if __name__ == "__main__":
    main()
