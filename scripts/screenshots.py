"""Regenerate docs/images from the bundled example runs. Run it as ``python -m scripts.screenshots``."""

import argparse
import io
import tempfile
from importlib.resources import files
from pathlib import Path

from PIL import Image

from tests.support.browser import Tab, opened_tab, running_chromium
from tests.support.tensorboard import running_tensorboard

IMAGES = Path(__file__).resolve().parents[1] / "docs" / "images"
WIDTH_PX = 1440
MARGIN_PX = 9

#: For each image: the place, and the last card in the picture.
SCREENSHOTS: dict[str, tuple[dict[str, object], str]] = {
    "overview": ({"run": "extra-context-simulated"}, "Backward pass"),
    "buckets": ({"run": "vgg16", "view": "buckets"}, "Timeline"),
    "rebuild": ({"run": "rebuild", "view": "buckets", "step": 1}, "Timeline"),
    "memory": ({"run": "extra-context-simulated", "view": "memory"}, "How it adds up"),
    "bandwidth": ({"run": "slow-link", "view": "communication"}, "Communication Operations Stats"),
    "unsynced": ({"run": "unsynced", "view": "buckets"}, "Layout"),
    "hang": ({"run": "hang"}, "Who waits for whom"),
    "history": ({"run": "drift", "view": "history"}, "Learning rate"),
    "changes": ({"run": "straggler", "view": "plan"}, "What to change first"),
    "balance": ({"run": "uneven-split", "view": "plan"}, "Batch balance"),
}


def photograph(tab: Tab, last_card: str) -> Image.Image:
    box = tab.card(last_card).bounding_box()
    assert box
    page = Image.open(io.BytesIO(tab.page.screenshot())).convert("RGB")
    return page.crop((0, 0, WIDTH_PX, round(box["y"] + box["height"]) + MARGIN_PX))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=IMAGES, help="the folder to write to")
    output = parser.parse_args().output
    output.mkdir(parents=True, exist_ok=True)
    examples = files("ddp_buckets_plugin") / "examples"
    with (
        tempfile.TemporaryDirectory() as cache,
        running_tensorboard("--logdir", examples, env={"DDP_BUCKETS_CACHE": cache}) as url,
        running_chromium() as browser,
        opened_tab(browser, url, viewport={"width": WIDTH_PX, "height": 2000}) as tab,
    ):
        for name, (place, last_card) in SCREENSHOTS.items():
            tab.show(**place)
            photograph(tab, last_card).save(output / f"{name}.png", optimize=True)
            print(output / f"{name}.png")


if __name__ == "__main__":
    main()
