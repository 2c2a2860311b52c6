import functools
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import torch
from ultralytics.nn.tasks import yaml_model_load
from ultralytics.utils import DEFAULT_CFG
from ultralytics.utils.downloads import GITHUB_ASSETS_NAMES
from ultralytics.utils.torch_utils import get_flops

from calibration.errors import LeafscoutError
from engines.models.cafm import cafm_yolov8
from engines.training import network
from tests.engines.training.conftest import tiny_recipe


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """A YOLOv8n of 80 classes, as the COCO one is."""
    model, path = (
        cafm_yolov8("n", 80, p2=False, cafm=False),
        tmp_path_factory.mktemp("release") / "yolov8n.pt",
    )
    torch.save({"model": model}, path)
    return model, path


@pytest.fixture
def release(stock, tmp_path, monkeypatch):
    """A loopback server in place of Ultralytics' release page. Yields the paths that were asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=stock[1].parent)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(network, "COCO_RELEASE", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("LEAFSCOUT_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.chdir(tmp_path)
        yield asked
        server.shutdown()


def test_the_baseline_has_the_papers_size():
    recipe = tiny_recipe(size="s", p2=False, cafm=False)
    model = network.build_network(recipe, 7)
    assert network.measure(model) == pytest.approx(network.PAPERS["YOLOv8s"], abs=0.05)
    assert network.describe(recipe, model).endswith("(the paper: 11.1 M parameters, 28.4 GFLOPs)")


def test_yolo11_is_counted_as_ultralytics_counts_it():
    model = network.build_network(tiny_recipe(model="yolo11", p2=False, cafm=False), 10)
    assert network.measure(model)[1] == pytest.approx(get_flops(model, 640), rel=0.04)


def test_stock_weights_reach_their_places_beside_the_new_layers(stock):
    source, model = stock[0].model, cafm_yolov8("n", 7)
    network.start_from(model, stock[1])
    layers = model.model
    for ours, theirs in [
        (layers[9].cv2, source[9].cv2),
        (layers[27], source[21]),
        (layers[28].cv2[1:], source[22].cv2),
    ]:
        torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()))


def test_weights_of_another_network_are_refused(stock):
    model = network.build_network(tiny_recipe(model="yolo11", p2=False, cafm=False), 7)
    with pytest.raises(LeafscoutError, match="another model or size"):
        network.start_from(model, stock[1])


def test_coco_weights_are_downloaded_once_and_only_when_asked_for(release, stock):
    assert network.find_start_weights(tiny_recipe(weights="auto")) is None
    assert not release
    for weights in ("coco", "coco", "auto"):
        assert network.find_start_weights(tiny_recipe(weights=weights)).read_bytes() == stock[1].read_bytes()
    assert release == ["/yolov8n.pt"]
    assert network.find_start_weights(tiny_recipe(weights="none")) is None


def test_a_failed_download_says_what_to_do(release):
    with pytest.raises(LeafscoutError, match=r"404.*--weights FILE"):
        network.find_start_weights(tiny_recipe(weights="coco", size="s"))


@pytest.mark.parametrize(
    ("model", "layout", "file"),
    [
        ("yolov3", "yolov3", "yolov3u.pt"),
        ("yolov5", "yolov5m", "yolov5mu.pt"),
        ("yolov9", "yolov9m", "yolov9m.pt"),
    ],
)
def test_older_yolos_go_by_ultralytics_names(release, model, layout, file):
    recipe = tiny_recipe(model=model, size="m", p2=False, cafm=False, weights="coco")
    assert file in GITHUB_ASSETS_NAMES
    assert yaml_model_load(f"{network.layout_name(recipe)}.yaml")["yaml_file"] == f"{layout}.yaml"
    with pytest.raises(LeafscoutError, match="404"):
        network.find_start_weights(recipe)
    assert release == [f"/{file}"]


@pytest.mark.parametrize("level", range(4))
def test_each_head_learns_from_objects_of_its_own_size_in_a_small_image(level):
    torch.manual_seed(0)
    model = network.build_network(tiny_recipe(p2=True, cafm=True), 1).train()
    model.args = DEFAULT_CFG
    side = 5 * float(model.stride[level]) / 192
    batch = {
        "img": torch.rand(2, 3, 192, 192),
        "batch_idx": torch.zeros(1),
        "cls": torch.zeros(1, 1),
        "bboxes": torch.tensor([[0.5, 0.5, side, side]]),
    }
    model.loss(batch)[0].sum().backward()
    assert model.model[-1].cv2[level][-1].bias.grad.any()
