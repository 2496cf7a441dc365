"""Accelerator requirements, most of which are checked without an accelerator."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import everlearn
from everlearn.data.transforms import (
    _resize_crops,
    crop_randomly,
    normalize_batch,
    to_device_as_floats,
)
from everlearn.methods.registry import BUILT_IN_METHODS

SYNCHRONIZING_OPS = {
    "_local_scalar_dense",
    "item",
    "equal",
    "nonzero",
    "masked_select",
    "is_nonzero",
}
BACKBONE_METHODS = [
    name for name, method_class in BUILT_IN_METHODS.items() if method_class.trains != "head"
]


class SyncRecorder(TorchDispatchMode):
    """Records the operations that would synchronize the host with the device."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in SYNCHRONIZING_OPS:
            self.operations.append(func)
        return func(*args, **kwargs or {})


class SecondStepProgress(everlearn.Progress):
    """Runs the second training step inside `context`."""

    def __init__(self, context):
        self.context, self.was_entered = context, False

    def track(self, steps, description, total):
        for index, step in enumerate(steps):
            if index == 1 and description.startswith("Training"):
                with self.context:
                    yield step
                self.was_entered = True
            else:
                yield step


@pytest.fixture
def model():
    """At 32 pixels the attention map would have one element."""
    return everlearn.create("test_resnet", image_size=48, device="cpu", precision="float32")


def add_first_task(model, data_root, method, **options):
    method_options = {"unprotected": "imagenet"} if method == "si" else {}
    samples = {"imagenet": data_root / "imagenet"}
    fast_options = {"epochs": 1, "batch_size": 10, "validation": 0, "flip": True, "force": True}
    return model.add(
        "first",
        data_root / "first",
        method=method,
        samples=samples,
        **method_options,
        **fast_options | options,
    )


@pytest.mark.parametrize("method", BACKBONE_METHODS)
def test_training_step_does_not_synchronize_with_device(model, data_root, method):
    progress = SecondStepProgress(SyncRecorder())
    add_first_task(model, data_root, method, progress=progress)
    assert progress.was_entered
    assert progress.context.operations == []


def test_float_resize_matches_uint8_resize():
    crops = [torch.randint(256, (*shape, 3), dtype=torch.uint8) for shape in [(9, 30), (25, 12)]]
    floats = _resize_crops(to_device_as_floats(crops, torch.device("cpu")), 16, [True, False])
    torch.testing.assert_close(
        floats, _resize_crops(crops, 16, [True, False]).float(), atol=1.01, rtol=0
    )


def test_augmentation_runs_on_device(model):
    device, pixels = torch.device("meta"), [torch.zeros(20, 30, 3, dtype=torch.uint8)] * 4
    crops = crop_randomly(pixels, torch.rand(5, 4), 16, 0.3, True, device)
    assert crops.device == device
    assert crops.dtype == torch.uint8
    views = normalize_batch(crops, model.manifest.preprocessing.normalisation, device)
    assert views.device == device
    assert views.shape == (4, 3, 16, 16)


class RaiseOnSync:
    def __enter__(self):
        torch.cuda.set_sync_debug_mode("error")

    def __exit__(self, *exception_info):
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("method", BACKBONE_METHODS)
def test_cuda_matches_cpu_without_synchronization(model, data_root, tmp_path, method):
    model.save(tmp_path / "model")
    cuda_model = everlearn.load(tmp_path / "model", device="cuda", precision="float32")
    actual = add_first_task(
        cuda_model, data_root, method, progress=SecondStepProgress(RaiseOnSync())
    )
    expected = add_first_task(model, data_root, method)
    assert actual.history[0]["task"] == pytest.approx(expected.history[0]["task"], abs=0.1)
