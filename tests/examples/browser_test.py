"""Opens a report of charlm in Chromium."""

import shutil
import unittest

from playwright.sync_api import sync_playwright
from running import ExampleTest


class BrowserTest(ExampleTest):
    def test_the_report_draws_alone_on_wide_and_narrow_screens(self):
        report = self.folder_of({}) / "report.html"
        flags = ["--precision", "mixed_fp16", "--steps", "30", "--report", report]
        self.assertEqual(self.launch(*flags).returncode, 0)

        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            for width, scheme in ((1280, "light"), (390, "dark")):
                page = browser.new_page(
                    viewport={"width": width, "height": 800}, color_scheme=scheme, offline=True
                )
                self.check_page(page, report.as_uri(), width)
            browser.close()

    def check_page(self, page, address, width):
        faults, requests = [], []
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        self.assertEqual((faults, requests), ([], [address]))

        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        self.assertIn("mixed_fp16", page.inner_text("body"))
        self.assertLessEqual(page.evaluate("document.documentElement.scrollWidth"), width)
        sizes = page.eval_on_selector_all(
            "svg", "all => all.map(each => Math.min(each.getBBox().width, each.clientWidth))"
        )
        self.assertGreater(len(sizes), 10)
        self.assertGreater(min(sizes), 20)


if __name__ == "__main__":
    unittest.main()
