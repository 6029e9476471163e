"""Train for 20 more steps, resuming from the latest checkpoint in a folder. Needs torch.

python examples/checkpoint_training.py gs://bucket/run
"""

import sys

import torch

import tffs


def train(url: str, steps: int = 20) -> None:
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    first = 1
    with tffs.CheckpointManager(url, keep=2) as manager:
        if (latest := manager.latest()) is not None:
            state = manager.load(latest)
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            first = latest + 1
        for step in range(first, first + steps):
            batch = torch.randn(32, 8)
            loss = (model(batch) - batch.sum(1, keepdim=True)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 10 == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                manager.save(step, state, wait=False)
                print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    train(sys.argv[1])
