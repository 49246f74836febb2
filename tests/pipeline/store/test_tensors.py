import threading

import psutil
import torch
from gapscope.pipeline.store import tensors
from gapscope.pipeline.store.arrays import read_about


def test_writing_permuted_weights_takes_little_memory(tmp_path):
    weights = torch.ones(2, 6000, 4000).permute(0, 2, 1)
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.001):
            sizes.append(process.memory_info().rss)

    monitor = threading.Thread(target=watch)
    monitor.start()
    try:
        tensors.write_tensors(tmp_path / "weights", {"first": weights})
    finally:
        done.set()
        monitor.join()
    assert len(sizes) > 10 and max(sizes) - sizes[0] < weights.nbytes / 4
    assert (tmp_path / "weights").stat().st_size > weights.nbytes
    (tmp_path / "weights").unlink()


def test_tensors_of_any_type_and_layout_read_back(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "_PIECE_BYTES", 16)
    values = torch.arange(105).view(3, 5, 7)
    kinds = (torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.float64)
    written = {str(kind): values.to(kind).permute(2, 0, 1) for kind in kinds}
    written |= {"all": values, "shared": values[1], "strided": values[0, :1, 0], "none": values[:0]}
    written |= {"scalar": torch.tensor(2.5, requires_grad=True), "ä": torch.ones(1).expand(9)}
    tensors.write_tensors(tmp_path / "a", written, {"step": 3})
    torch.testing.assert_close(tensors.read_tensors(tmp_path / "a"), written, rtol=0, atol=0)
    assert read_about(tmp_path / "a") == {"step": 3}
