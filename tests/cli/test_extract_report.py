"""The report, as a browser shows it."""

import json
import os
import shutil
import subprocess
from html import unescape

import pytest

from tests.pictures import tinted

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = '"><img src=x onerror=alert(1)><script>document.title=1'

# Shows the page in a frame, and writes down what the browser has made of it.
PROBE = """<iframe src="report.html" width="1000" onload="
  const page = this.contentDocument, images = [...page.images];
  document.body.textContent = JSON.stringify({
    images: images.length, broken: images.filter(image => !image.naturalWidth).length,
    outside: page.querySelectorAll('script, link, [src]:not([src^=data])').length,
    overflow: page.documentElement.scrollWidth > 1000, text: page.body.innerText})"></iframe>"""


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
@pytest.mark.parametrize("classes", [4, 257])
def test_the_page_is_whole_offline_and_keeps_names_as_text(vggzoo_cli, narrow_model, tmp_path, classes):
    for index in range(max(2 * classes, 40)):
        name = MARKUP if index % classes == 0 else f"class {index % classes}"
        tinted(tmp_path / "photos" / name / f"{index}&amp;.png", 0, index)
    (tmp_path / "photos/class 1/<b>.jpg").write_text("no")
    flags = ["--svm", "--model", narrow_model, "--scales", 32, "--layer", "pool4", "--out", tmp_path / "out"]
    assert vggzoo_cli("extract", tmp_path / "photos", *flags).status == 0
    shutil.rmtree(tmp_path / "photos")

    (probe := tmp_path / "out/probe.html").write_text(PROBE)
    quiet = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    quiet += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'browser'}"]
    quiet += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [BROWSER, *quiet, "--allow-file-access-from-files", "--dump-dom", probe.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    seen = json.loads(unescape(dom.partition("<body>")[2].partition("</body>")[0]))

    assert seen["images"] >= 10
    assert (seen["broken"], seen["outside"], seen["overflow"]) == (0, 0, False)
    for words in (MARKUP, "&amp;.png", "class 1/<b>.jpg", f"class {classes - 1}", "Confusion", "vggzoo extract", "±"):
        assert words in seen["text"]
