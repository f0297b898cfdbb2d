import pytest
import torch

from omni_backend.runners.tiles import decode_in_tiles


@pytest.mark.parametrize(("height", "width"), [(32, 32), (33, 90), (7, 200), (100, 100)])
def test_tiles_cover_the_image_and_hide_their_edges(height, width):
    def decode(latents):
        assert max(latents.shape[:2]) <= 32
        return latents.permute(2, 0, 1).repeat_interleave(8, 1).repeat_interleave(8, 2)

    def with_border(latents):
        """As a convolution's padding darkens it."""
        return torch.nn.functional.avg_pool2d(decode(latents), 3, 1, 1)

    latents = torch.rand(height, width, 3, generator=torch.Generator().manual_seed(0))
    expected = latents.permute(2, 0, 1).repeat_interleave(8, 1).repeat_interleave(8, 2)
    torch.testing.assert_close(decode_in_tiles(decode, latents, (0, 1), 32), expected)
    assert decode_in_tiles(with_border, torch.ones_like(latents), (0, 1), 32)[:, 1:-1, 1:-1].min() > 0.98
