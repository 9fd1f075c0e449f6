import subprocess
import sys
import warnings
from base64 import b64decode
from io import BytesIO
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from autograd_clinic._text import size_text
from autograd_clinic.render.memory import _thin
from helpers import kit, track_memory
from helpers.charts.curves import points
from helpers.charts.sketch import sketch_curves, sketch_memory


def test_a_memory_chart_names_its_device_and_peak_and_shows_activations(device):
    model = kit.conv_chain(2).to(device)
    with track_memory(model) as trace:
        model(torch.randn(4, 3, 32, 32, device=device)).sum().backward()
    chart = kit.plot_memory({"<b>$x^": trace}, "$a_")
    assert device.type.upper() in chart.alt and size_text(trace.total_peak) in chart.alt
    assert "<b>" not in chart.html()
    pixels = np.array(Image.open(BytesIO(chart.png)))
    assert (pixels == (0xE6, 0x9F, 0x00)).all(-1).mean() > 0.03


def test_an_empty_trace_can_be_drawn():
    with track_memory() as trace:
        pass
    assert "0 B" in kit.plot_memory(trace).alt


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(1, 5000), st.integers(0, 100))
def test_thinning_a_timeline_keeps_its_peak_and_its_end(length, seed):
    random = np.random.default_rng(seed)
    times, totals = np.sort(random.random(length)), random.random(length)
    kept = _thin(times, totals)
    assert totals.argmax() in kept and kept[-1] == length - 1 and len(kept) <= 1202


def test_smoothing_is_a_trailing_mean():
    assert points([3, 5, 10, 0], smooth=2)[1].tolist() == [4, 7.5, 5]


def test_curves_name_their_data_and_refuse_nothing_to_plot():
    assert "Data: toy" in kit.plot_curves("t", {"loss": {"a": [2, 1]}}, data="toy").alt
    with pytest.raises(ValueError, match="nothing to plot"):
        kit.plot_curves("t", {})


def test_a_table_keeps_text_as_text():
    table = kit.table({"<img>": {"<a>": "`<b>`", "n": 0.123456}}, "<hr>")
    assert "0.123" in table.text and "<code>&lt;b&gt;</code>" in table.html
    assert not any(tag in table.html for tag in ("<img>", "<a>", "<hr>"))


def test_only_the_expected_error_is_calmed(capsys):
    with kit.expect_error("by zero"):
        _ = 1 / 0
    assert "ZeroDivisionError, as expected" in capsys.readouterr().out
    with pytest.raises(KeyError), kit.expect_error("by zero"):
        raise KeyError("other")
    with kit.expect_error("by zero"):
        pass
    assert "No error" in capsys.readouterr().out


def test_only_the_expected_warning_is_calmed(capsys):
    with pytest.warns(UserWarning, match="other") as caught, kit.expect_warning("(known)"):
        warnings.warn("a (known) one", stacklevel=1)
        warnings.warn("other", stacklevel=1)
    assert len(caught) == 1 and "a (known) one" in capsys.readouterr().out


def test_the_instruments_load_no_drawing_library():
    code = "import sys, helpers; helpers.track_memory; print({'matplotlib', 'ipywidgets'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def shapes(html):
    svg = ElementTree.fromstring(b64decode(html.split("base64,")[1].split('"')[0]))
    lines = [line.get("points").split() for line in svg.findall("{*}polyline")]
    return [[tuple(map(float, point.split(","))) for point in line] for line in lines], list(svg.itertext())


def test_a_sketched_curve_is_to_scale_and_skips_what_is_not_finite():
    (line,), texts = shapes(sketch_curves("<t>", "y", {"a&b": [0, 1, float("nan"), 4]}))
    (x0, y0), (x1, y1), (x2, y2) = line
    assert ((x2 - x0) / (x1 - x0), (y2 - y0) / (y1 - y0)) == pytest.approx((3, 4), rel=0.01)
    assert {"<t>", "a&b"} <= set(texts)


def test_a_sketched_timeline_touches_a_line_at_its_own_peak():
    with track_memory() as trace:
        torch.ones(1000).exp()
    (area, *_, mark), _ = shapes(sketch_memory(trace, against=("peak", trace.total_peak)))
    assert min(y for _, y in area) == mark[0][1]
