import pytest
import torch

from engines.models.cafm import cafm_yolov8
from engines.runtime.backend import has_gpu
from engines.training.forward import Forward, replayed
from engines.training.hardware import Hardware


def gradients(run, model, images):
    model.zero_grad()
    boxes, scores, *_ = run(images)
    (boxes.square().mean() + scores.square().mean()).backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


@pytest.mark.gpu
@pytest.mark.skipif(not has_gpu(), reason="needs an NVIDIA GPU")
def test_a_replayed_step_gives_the_plain_steps_gradients():
    torch.manual_seed(0)
    plain, graphed = (cafm_yolov8("n", 3).cuda().train() for _ in range(2))
    graphed.load_state_dict(plain.state_dict())
    hardware = Hardware("0", 1, bfloat16=False, channels_last=False)
    run = replayed(Forward(graphed, hardware), torch.rand(4, 3, 128, 128, device="cuda"))
    torch.testing.assert_close(graphed.state_dict(), plain.state_dict())

    reference = Forward(plain, hardware)
    for batch in (4, 3, 4):
        images = torch.rand(batch, 3, 128, 128, device="cuda")
        wanted = gradients(reference, plain, images)
        assert (gradients(run, graphed, images) - wanted).norm() < 0.02 * wanted.norm()
