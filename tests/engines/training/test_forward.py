import pytest
import torch

from engines.models.cafm import cafm_yolov8
from engines.runtime.backend import has_gpu
from engines.training.forward import Forward, replayed
from engines.training.hardware import Hardware


def gradients(run, model, images):
    model.zero_grad()
    sum(output.square().mean() for output in run(images)[:3]).backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


@pytest.mark.gpu
@pytest.mark.skipif(not has_gpu(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize(("quick", "tolerance"), [(False, 0.02), (True, 0.1)])
def test_a_replayed_step_gives_the_plain_steps_gradients(quick, tolerance):
    torch.manual_seed(0)
    hardware = Hardware("0", 1, bfloat16=quick, channels_last=quick)
    layout = {"memory_format": hardware.memory_format}
    plain, graphed = (cafm_yolov8("n", 3).cuda().to(**layout).train() for _ in range(2))
    graphed.load_state_dict(plain.state_dict())
    run = replayed(Forward(graphed, hardware), torch.rand(4, 3, 128, 128, device="cuda").to(**layout))
    torch.testing.assert_close(graphed.state_dict(), plain.state_dict())

    reference = Forward(plain, hardware)
    for batch in (4, 3, 4):
        images = torch.rand(batch, 3, 128, 128, device="cuda").to(**layout)
        wanted = gradients(reference, plain, images)
        assert (gradients(run, graphed, images) - wanted).norm() < tolerance * wanted.norm()
