"""torch, Lightning and TensorBoard."""

import pytest

import tffs
from tests.support import calls, noise, run_python

pytestmark = pytest.mark.heavy


def test_torch_save_and_load(url):
    import torch

    state = {"weight": torch.randn(3000, 2000), "step": 3}
    with tffs.open(f"{url}/model.pt", "wb") as file:
        torch.save(state, file)
    with tffs.open(f"{url}/model.pt") as file:
        found = torch.load(file)
    assert torch.equal(found["weight"], state["weight"]) and found["step"] == 3


def test_forked_workers_share_a_file_that_the_parent_opened(gcs):
    gcs.put("bucket", "records", noise(64 * 100_000))
    printed = run_python("""
        import torch, tffs

        file = tffs.open("gs://bucket/records")
        content = file.read()

        class Records(torch.utils.data.Dataset):
            def __len__(self):
                return 64

            def __getitem__(self, index):
                start = file.seek(index * 100_000)
                return file.read(100_000) == content[start : start + 100_000]

        options = dict(shuffle=True, num_workers=3, multiprocessing_context="fork")
        for epoch in range(2):
            file.seek(0)
            file.read(1 << 20)  # Leaves read-ahead running across the fork.
            print(sum(int(same) for same in torch.utils.data.DataLoader(Records(), **options)))
    """)
    assert printed.split() == ["64", "64"]


def test_lightning_checkpoints_and_resumes(url):
    import lightning
    import torch
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import CSVLogger

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch, index):
            self.log("loss", loss := (self.layer(batch) - 1).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.1)

    def fit(folder, epochs, resume=None):
        torch.manual_seed(0)
        model, batches = Model(), torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=4)
        trainer = lightning.Trainer(
            max_epochs=epochs,
            callbacks=ModelCheckpoint(folder, save_last=True),
            logger=CSVLogger(folder),
            log_every_n_steps=1,
            enable_progress_bar=False,
        )
        trainer.fit(model, batches, ckpt_path=resume)
        return model.layer.weight

    fit(f"{url}/resumed", 2)
    resumed = fit(f"{url}/resumed", 4, f"{url}/resumed/last.ckpt")
    assert torch.equal(resumed, fit(f"{url}/whole", 4))
    assert torch.equal(
        tffs.load(f"{url}/resumed/last.ckpt", "torch")["state_dict.layer.weight"], resumed
    )
    with tffs.open(f"{url}/whole/lightning_logs/version_0/metrics.csv") as metrics:
        assert len(metrics.readlines()) == 17


def test_tensorboard_keeps_every_scalar_under_the_write_limit(gcs, monkeypatch):
    gcs.strict_limits = True
    # With TensorFlow installed, TensorBoard would use its filesystems and not fsspec's.
    without_tensorflow = "import sys; sys.modules['tensorflow'] = None\n"
    monkeypatch.setenv("FSSPEC_TFFS_APPEND_CLOSE_WAITS", "false")
    run_python(
        without_tensorflow
        + "from torch.utils.tensorboard import SummaryWriter\n"
        + "with SummaryWriter('tffs://bucket/board') as writer:\n"
        + "    for step in range(100): writer.add_scalar('loss', step / 4, step)"
    )
    printed = run_python(
        without_tensorflow
        + "from tensorboard.backend.event_processing.event_accumulator import EventAccumulator\n"
        + "print(*(it.value for it in EventAccumulator('tffs://bucket/board').Reload().Scalars('loss')))"
    )
    assert list(map(float, printed.split())) == [step / 4 for step in range(100)]
    assert len(calls(gcs, "compose")) < 30
