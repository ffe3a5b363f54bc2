"""Streams of frames: from files, and from a real RTSP server on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from conftest import contents, run
from torch import nn

import deploykit
from deploykit.predictor.addresses import Kind, address_of

PASSWORD = "s3cr#t@x!"


def brightness_bundle(folder, **options):
    """Returns the bundle of a model whose output is the mean of each channel."""
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return deploykit.export(
        model, imgsz=16, mean=0, task="tensors", target="onnxruntime", output=folder, **options
    ).folder


@pytest.fixture(scope="module")
def brightness(tmp_path_factory):
    return brightness_bundle(tmp_path_factory.mktemp("brightness"))


def write_ramp(name, frames):
    """Writes a video whose frames each have eight times their number as their grey level."""
    video = cv2.VideoWriter(name, cv2.VideoWriter.fourcc(*"MJPG"), 30, (64, 48))
    for number in range(frames):
        video.write(np.full((48, 64, 3), 8 * number % 256, np.uint8))
    video.release()
    return name


def readers():
    return [thread for thread in threading.enumerate() if thread.name == "deploykit frames"]


@pytest.mark.parametrize("options", [{}, {"batch": 4}, {"frame": "64x48"}], ids=str)
def test_a_file_loses_no_frame_however_slowly_it_is_read(options):
    results = []
    stream = deploykit.load(brightness_bundle("bundle", **options)).stream(write_ramp("ramp.avi", 30))
    for result in stream:
        results.append(result)
        time.sleep(0.002)
    assert [result.index for result in results] == list(range(30))
    assert [round(result.image.mean() / 8) for result in results] == list(range(30))
    assert [round(255 * result.prediction.tensors["output"][0] / 8) for result in results] == list(range(30))
    assert (stream.dropped, stream.notes) == (0, [])


def test_the_next_frame_is_decoded_while_the_model_runs(brightness, monkeypatch):
    predictor = deploykit.load(brightness)
    stream = predictor.stream(write_ramp("ramp.avi", 30))
    decoded, frames, runtime = threading.Semaphore(0), stream.source.frames, predictor.runtime

    def counting(stopped):
        for frame in frames(stopped):
            decoded.release()
            yield frame

    def waiting_for_a_second_frame(feeds):
        assert all(decoded.acquire(timeout=30) for _ in range(2))
        return runtime(feeds)

    predictor.prepare([np.zeros((8, 8, 3), np.uint8)])
    monkeypatch.setattr(stream.source, "frames", counting)
    monkeypatch.setattr(predictor, "runtime", waiting_for_a_second_frame)
    with stream:
        assert next(stream).index == 0


def test_leaving_a_loop_early_ends_the_reading(brightness):
    for _ in deploykit.load(brightness).stream(write_ramp("ramp.avi", 30)):
        assert readers()
        break
    assert not readers()


def test_a_video_that_is_cut_off_is_reported(brightness):
    os.truncate(write_ramp("cut.avi", 60), Path("cut.avi").stat().st_size * 2 // 3)
    result = deploykit.predict(brightness, "cut.avi")
    assert result.notes == (f"cut.avi ends after {result.images} of its 60 frames. It may be cut off.",)
    assert deploykit.predict(brightness, write_ramp("whole.avi", 60), max_frames=7).images == 7


@pytest.mark.parametrize(
    ("source", "kind", "name", "ends"),
    [
        (0, Kind.CAMERA, "camera 0", False),
        ("/dev/video2", Kind.CAMERA, "camera 2", False),
        (" RTSP://me:a/b@c@cam:554/live?password=x\n", Kind.NETWORK, "rtsp://cam:554", False),
        (Path("rtsp://me:secret@cam/live"), Kind.NETWORK, "rtsp://cam", False),
        (
            "rtspsrc location=rtsp://cam user-pw=secret ! decodebin ! appsink",
            Kind.PIPELINE,
            "the rtspsrc pipeline",
            False,
        ),
        ("filesrc location=a.mp4 ! decodebin ! appsink", Kind.PIPELINE, "the filesrc pipeline", True),
    ],
)
def test_each_kind_of_source_has_a_name_without_its_password(source, kind, name, ends):
    address = address_of(source)
    assert (address.kind, address.name, address.says_that_it_ends) == (kind, name, ends)
    assert "secret" not in repr(address)


def test_a_live_source_that_opens_and_gives_no_frame_is_an_error(brightness):
    stream = deploykit.load(brightness).stream(write_ramp("ramp.avi", 3))
    stream.source.close()
    stream.source.is_live = True
    with pytest.raises(deploykit.DeploykitError, match="cannot open"):
        next(stream)


def test_a_path_that_exists_is_never_taken_for_anything_else():
    for name in ("0", "wow ! clips"):
        Path(name).mkdir()
        assert address_of(name).kind is Kind.PATH


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("63", "cannot open camera 63"),
        ("absent.mp4", "absent.mp4 does not exist"),
        ("rtps://me:secret@cam/live", "rtps:// is not an address"),
        ("me:secret@cam/live", "cam/live does not exist"),
        ("nosuchsrc user-pw=secret ! appsink", "pipeline"),
    ],
)
def test_a_source_that_cannot_be_opened_is_named(brightness, source, message):
    outcome = run("predict", brightness, source)
    assert outcome.exit_code == 2, outcome.output
    assert message in outcome.stderr
    assert "secret" not in outcome.output


def test_an_address_in_the_bundles_place_keeps_its_password(brightness):
    assert "secret" not in run("predict", "rtsp://me:secret@cam/live", brightness).output


class Camera:
    """MediaMTX, which plays its built-in H.264 clip to a reader who has the password."""

    def __init__(self, program):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        settings = {
            **dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False),
            "rtspAddress": f"127.0.0.1:{self._port}",
            "rtspTransports": ["tcp"],
            "authInternalUsers": [{"user": "viewer", "pass": PASSWORD, "permissions": [{"action": "read"}]}],
            "paths": {"live": {"alwaysAvailable": True, "alwaysAvailableTracks": [{"codec": "H264"}]}},
        }
        Path("mediamtx.yml").write_text(yaml.safe_dump(settings))
        self._program = program
        self.name = f"rtsp://127.0.0.1:{self._port}"
        self.address = f"rtsp://viewer:{PASSWORD}@127.0.0.1:{self._port}/live"

    def start(self):
        with Path("mediamtx.log").open("w") as log:
            self._process = subprocess.Popen([self._program, "mediamtx.yml"], stdout=log)
        while "listener opened" not in Path("mediamtx.log").read_text():
            assert self._process.poll() is None, Path("mediamtx.log").read_text()
            time.sleep(0.02)

    def stop(self):
        self._process.kill()
        self._process.wait()


@pytest.fixture
def camera(tools):
    camera = Camera(tools / "bin" / "mediamtx")
    camera.start()
    yield camera
    camera.stop()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_live_source_drops_stale_frames_and_comes_back_after_its_server_does(brightness, camera, caplog, capfd):
    with deploykit.load(brightness).stream(camera.address) as stream:
        first = next(stream)
        dropped = stream.dropped
        wait_until(lambda: stream.dropped >= dropped + 3)
        assert next(stream).index >= first.index + 4

        camera.stop()
        wait_until(lambda: "was lost" in caplog.text)
        time.sleep(0.7)  # A try fails meanwhile.
        assert stream.reconnections == 0
        camera.start()
        wait_until(lambda: stream.reconnections == 1)
        *_, last = islice(stream, 3)
        assert last.image.shape == first.image.shape
    assert not readers()
    assert "s3cr" not in caplog.text + "".join(capfd.readouterr())


def test_predict_reads_a_camera_until_ctrl_c_and_keeps_no_password(brightness, camera):
    def predict(address):
        command = [sys.executable, "-m", "deploykit", "predict", brightness, address, "--json", "--verbose"]
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background starts with it ignored.
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    refused = predict(camera.address.replace("viewer", "nobody"))
    process = predict(camera.address)
    wait_until(lambda: list(Path().glob("*_predictions/*.mp4")))
    process.send_signal(signal.SIGINT)
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    result = json.loads(output)
    folder = Path(result["folder"])
    assert len(json.loads((folder / "predictions.json").read_text())) == result["images"] > 0
    assert "s3cr" not in output + errors + str(contents(folder))

    output, errors = refused.communicate()
    assert refused.returncode == 2
    assert f"cannot open {camera.name}" in errors
    assert "s3cr" not in output + errors
