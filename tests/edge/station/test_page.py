import os
import subprocess
import zipfile

import cv2
import numpy as np
import pytest
from playwright.sync_api import expect

from benchmarks.station import alert, position, status
from calibration.images import read_image
from calibration.reader import read_dataset
from edge.demo.row import FPS, SIZE, DrawnRow
from edge.main import main
from tests.conftest import LEAFSCOUT
from tests.edge.station.browser import chromium
from tests.edge.station.conftest import JPEG, NASTY_DEVICE, NASTY_LABEL


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def tab(browser):
    with browser.new_context(viewport={"width": 390, "height": 800}) as context:
        context.set_default_timeout(120_000)
        tab, faults = context.new_page(), []
        tab.on("pageerror", faults.append)
        tab.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        yield tab
        assert not faults


def test_from_a_video_to_the_page_to_a_dataset_and_trying_a_model(ground, tab, tmp_path, monkeypatch):
    row, video, photo = DrawnRow(), tmp_path / "row.avi", tmp_path / "leaf.png"
    writer = cv2.VideoWriter(str(video), cv2.VideoWriter_fourcc(*"MJPG"), FPS, SIZE)
    for index in range(20, 50):
        writer.write(row.frame(index))
    writer.release()
    cv2.imwrite(str(photo), row.frame(40))
    page = ground.station()
    tab.goto(page.url)
    expect(tab.locator("#no-alerts")).to_be_visible()

    monkeypatch.setattr("signal.signal", lambda *_: None)
    device = ["--broker", ground.broker.url, "--device-id", "rover", "--state-dir", str(tmp_path / "rover")]
    assert main(["run", "--source", str(video), *device]) == 0
    card = tab.locator(".alert", has_text="Leaf Spot")
    expect(card).to_contain_text("rover")
    expect(card.locator("img")).not_to_have_js_property("naturalWidth", 0)
    card.get_by_role("button", name="Right").click()
    expect(card.get_by_role("button", name="Right")).to_have_attribute("aria-pressed", "true")

    tab.get_by_text("Export").click()
    with tab.expect_download() as download:
        tab.get_by_text("as a dataset").click()
    zipfile.ZipFile(download.value.path()).extractall(tmp_path)
    dataset = read_dataset(tmp_path / "marked-alerts")
    (sample,), (marked,) = dataset.samples, page.get("/api/alerts?mark=right")
    assert dataset.names == ("Leaf Spot",)
    # The labelled part of the photo is the alert's box in the video, with nothing drawn over it.
    picture = read_image(sample.image)
    x1, y1, x2, y2 = np.rint(sample.xyxy[0] * (picture.shape[1::-1] * 2)).astype(int)
    left, top, right, bottom = map(round, marked["box"])
    truth = cv2.resize(row.frame(20 + marked["frame"])[top:bottom, left:right], (x2 - x1, y2 - y1))
    difference = cv2.absdiff(picture[y1:y2, x1:x2], truth)
    assert difference.mean() < 10 and difference[0].mean() < 20

    tab.get_by_role("link", name="Try a model").click()
    tab.locator("#file").set_input_files(photo)
    expect(tab.locator("#try-picture .box", has_text="Leaf Spot").first).to_be_visible()
    tab.locator("#file").set_input_files(video)
    expect(tab.locator("#try-note")).to_contain_text("of 5 frames")
    expect(tab.locator("#player")).to_be_visible()


def test_with_a_token_and_names_that_hold_markup(ground, tab):
    page = ground.station(token="0123456789abcdef")
    remarks = {
        "severity": 0,
        "second_opinion": {"label": NASTY_LABEL, "score": 1, "agrees": False, "model": "m"},
    }
    nasty = alert(NASTY_DEVICE, 1, label=NASTY_LABEL, camera=NASTY_LABEL, position=position(0, 0), **remarks)
    ground.publish(NASTY_DEVICE, "alerts", nasty)
    ground.publish(NASTY_DEVICE, f"images/{nasty.id}", JPEG)
    ground.publish(NASTY_DEVICE, "status", status(NASTY_DEVICE, 1, state="blind", problem=NASTY_LABEL))
    ground.publish("rover", "alerts", alert("rover", 1, position=position(9, 9)))
    tab.goto(page.url)
    tab.get_by_label("Token").fill("0123456789abcdef")
    tab.keyboard.press("Enter")
    expect(tab.locator(".alert")).to_have_count(2)
    tab.locator("select[name=label]").select_option(NASTY_LABEL)
    tab.locator("select[name=device]").select_option(NASTY_DEVICE)
    expect(tab.locator(".alert h3")).to_have_text([NASTY_LABEL])
    expect(tab.locator(".alert img")).to_have_js_property("naturalWidth", 96)
    expect(tab.locator(".alert")).to_contain_text(
        f"0% of the leaf is discolouredSecond opinion differs: {NASTY_LABEL}"
    )
    expect(tab.locator(".marker")).to_have_count(1)
    tab.locator(".marker").click()
    expect(tab.locator("#detail")).to_contain_text(f"{NASTY_DEVICE}, {NASTY_LABEL}")
    tab.keyboard.press("Escape")
    assert tab.evaluate("document.documentElement.scrollWidth") == 390

    # While someone works down the list, a new alert waits.
    tab.set_viewport_size({"width": 390, "height": 200})
    tab.evaluate("scrollTo(0, 9999)")
    ground.publish(NASTY_DEVICE, "alerts", alert(NASTY_DEVICE, 2, label=NASTY_LABEL))
    expect(tab.locator("#count")).to_have_text("2 alerts")
    expect(tab.locator(".alert")).to_have_count(1)
    tab.get_by_text("Show new alerts").click()
    expect(tab.locator(".alert")).to_have_count(2)

    tab.get_by_role("link", name="Devices").click()
    expect(tab.locator(".device").first).to_contain_text(f"{NASTY_DEVICE}blind{NASTY_LABEL}")
    assert (tab.title(), tab.locator("body script, img[src=x]").count()) == ("Leafscout station", 0)


def test_the_demo_serves_the_page_with_a_map_and_a_live_view_until_it_is_stopped(tab, tmp_path):
    command, environ = [LEAFSCOUT, "demo", "--page"], os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, env=environ
    ) as demo:
        try:
            tab.goto(
                next(line.split()[1] for line in demo.stderr if line.startswith("Open http://127.0.0.1:"))
            )
            expect(tab.locator(".marker").first).to_be_visible()
            expect(tab.get_by_alt_text("Covered ground")).to_be_visible()
            tab.get_by_role("link", name="Devices").click()
            tab.get_by_text("Watch simulated").click()
            expect(tab.locator("#live .box").first).to_be_visible()
        finally:
            demo.terminate()
        assert "Traceback" not in demo.stderr.read()
    assert (demo.returncode, list(tmp_path.iterdir())) == (143, [])
