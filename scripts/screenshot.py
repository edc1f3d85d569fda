"""Takes a picture of an HTML report: python scripts/screenshot.py REPORT.html OUT.png"""

from __future__ import annotations

import shutil
from pathlib import Path

import click
from playwright.sync_api import sync_playwright


@click.command()
@click.argument("report", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("png", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--width", default=1200, show_default=True)
@click.option("--height", type=int, help="Cut the page off here. By default all of it is shown.")
@click.option("--scale", default=1.0, show_default=True, help="Device pixels to a CSS pixel.")
@click.option("--dark", is_flag=True)
@click.option("--grey", is_flag=True, help="As seen with no colour vision.")
@click.option("--token", type=int, help="Show the logprobs at this position of the worst case.")
def main(
    report: Path,
    png: Path,
    width: int,
    height: int | None,
    scale: float,
    dark: bool,
    grey: bool,
    token: int | None,
) -> None:
    """Save a picture of REPORT as PNG."""
    chromium = shutil.which("chromium")
    if chromium is None:
        raise click.ClickException("chromium is not on PATH. Install it, as with `apt-get install chromium`.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-quic"]
        )
        page = browser.new_page(
            viewport={"width": width, "height": 600},
            device_scale_factor=scale,
            color_scheme="dark" if dark else "light",
        )
        page.goto(report.resolve().as_uri())
        if page.locator(".case").count():
            page.locator(".detail").wait_for()
        whole = page.evaluate("document.documentElement.scrollHeight")
        page.set_viewport_size({"width": width, "height": height or whole})
        if grey:
            session = page.context.new_cdp_session(page)
            session.send("Emulation.setEmulatedVisionDeficiency", {"type": "achromatopsia"})
        if token is not None:
            page.locator(".token").nth(token).focus()
        page.screenshot(path=png)


if __name__ == "__main__":
    main()
