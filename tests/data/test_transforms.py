import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms.v2 import functional as reference

from everlearn.data.preprocessing import Normalization
from everlearn.data.transforms import (
    compute_normalization,
    crop_centers,
    crop_randomly,
    normalize_batch,
    warp_randomly,
)

hypothesis_settings = settings(derandomize=True, deadline=None, max_examples=25)
sides = st.integers(16, 32)


def make_noise_image(height, width):
    return torch.randint(256, (height, width, 3), dtype=torch.uint8)


@hypothesis_settings
@given(sides, sides)
def test_center_crop_and_normalization_match_torchvision(height, width):
    image = make_noise_image(height, width)
    statistics = Normalization(mean=(0.4, 0.5, 0.6), std=(0.1, 0.2, 0.3))
    batch = normalize_batch(crop_centers([image], 16), statistics, torch.device("cpu"))

    crop = reference.center_crop(image.permute(2, 0, 1), 16) / 255
    expected = reference.normalize(crop, statistics.mean, statistics.std)
    torch.testing.assert_close(batch[0], expected)
    assert batch.is_contiguous(memory_format=torch.channels_last)


@hypothesis_settings
@given(sides, sides, st.floats(0.001, 1), st.booleans())
def test_random_crops_stay_in_bounds_and_flip_only_if_enabled(height, width, min_area, flip):
    ramp = (50 + 5 * torch.arange(width)).byte()[None, :, None].expand(height, width, 3)
    draws = torch.rand(5, 32, generator=torch.Generator().manual_seed(0))
    crops = crop_randomly([ramp] * 32, draws, 16, min_area, flip, torch.device("cpu"))
    assert crops.shape == (32, 16, 16, 3)
    assert ramp.min() <= crops.min() <= crops.max() <= ramp.max()
    assert bool((crops[:, 0, 0] > crops[:, 0, -1]).any()) == flip


@hypothesis_settings
@given(st.integers(0, 99), st.booleans())
def test_random_warps_preserve_corners_and_pixel_order(seed, flip):
    ramp = 8 * torch.arange(32)
    frame = torch.stack(torch.broadcast_tensors(ramp[None], ramp[:, None], ramp[0]), dim=2).byte()
    draws = torch.rand(5, 16, generator=torch.Generator().manual_seed(seed))
    warped = warp_randomly(frame.expand(16, -1, -1, -1), draws, flip)
    is_flipped = (draws[4] < 0.5) & flip
    warped[is_flipped] = warped[is_flipped].flip(2)
    assert (warped[:, ::31, ::31] == frame[::31, ::31]).all()
    assert (warped[..., 0].int().diff(dim=2) > 0).all()
    assert (warped[..., 1].int().diff(dim=1) > 0).all()
    assert not (warped == frame).all()


def test_compute_normalization_matches_std_mean():
    pixels = [make_noise_image(8, 8), make_noise_image(8, 8)]
    std, mean = torch.std_mean(torch.stack(pixels).view(-1, 3) / 255, dim=0, correction=0)
    actual = compute_normalization(pixels)
    torch.testing.assert_close(torch.tensor([actual.mean, actual.std]), torch.stack([mean, std]))
