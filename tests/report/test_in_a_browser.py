"""Both HTML pages, as Chromium shows them."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from editing import weights
from PIL import Image

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
MARKUP = "<img src=x onerror=alert(1)>&amp;"
# The pages may hold no script, so a page around them does the measuring.
PROBE = """<iframe src="{page}" width="1000" height="3000"></iframe><pre></pre><script>
onload = () => {{
  const page = frames[0].document, drawn = (one) => one.getBoundingClientRect().width > 0;
  document.querySelector("pre").textContent = JSON.stringify({{
    text: page.body.innerText,
    pictures: [...page.images].filter(drawn).map((one) => one.naturalWidth),
    plots: [...page.querySelectorAll("svg")].filter(drawn).map((one) => one.ariaLabel),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    badge: frames[0].getComputedStyle(page.querySelector(".badge")).color,
  }});
}};
</script>"""


def shown(page):
    (probe := page.with_name("probe.html")).write_text(PROBE.format(page=page.name))
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={page.with_suffix('.profile')}"]
    flags += ["--allow-file-access-from-files", "--dump-dom", *["--no-sandbox"] * (os.geteuid() == 0)]
    done = subprocess.run([CHROMIUM, *flags, probe.as_uri()], capture_output=True, text=True, timeout=120, check=True)
    return json.loads(html.unescape(re.search("<pre>(.*)</pre>", done.stdout, re.DOTALL)[1]))


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_a_passing_report_and_the_summary(lab, tf):
    def model(image):
        features = tf.tanh(tf.nn.conv2d(image, weights(3, 3, 3, 4), 2, "VALID"))
        return {"scores": tf.reshape(features, [1, -1]) @ weights(100, 2)}

    random = np.random.default_rng(0)
    for number in range(12):
        (folder := lab.folder / "pictures" / ("cats", MARKUP)[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (20, 20, 3), np.uint8)).save(folder / f"{number}.png")
    flags = ["--quantization=int8", "--input_ranges=image=0:1", f"--input_data={folder.parent}"]
    outcome = lab.passes(lab.save(model, image=[1, 12, 12, 3]), *flags, "--delegate=none", f"--test_label={MARKUP}")

    report = shown(outcome.reports / "report.html")
    assert report["pictures"] == [12] * 6 and {"Error by op", "Error by sample"} <= set(report["plots"])
    assert f"{MARKUP}/" in report["text"] and "each 6 dB more halves it" in report["text"]
    (page := lab.folder / "summary.html").write_text(lab.cli("summary", outcome.reports, "--format=html").out)
    summary = shown(page)
    assert MARKUP in summary["text"] and summary["pictures"] == []
    assert report["overflow"] == summary["overflow"] == 0 and report["badge"] == summary["badge"] == "rgb(23, 117, 60)"
