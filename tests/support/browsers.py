"""Chromium and a stock Firefox behind one small interface. Both open only files, and reach no network."""

import base64
import itertools
import json
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

LAPTOP, PHONE = (1366, 768), (390, 844)
_WATCH = """() => {
  window.failures = [];
  addEventListener("error", (event) => failures.push(event.message ?? "failed to load"), true);
}"""


class Browser:
    """``run`` calls a JavaScript function in the page, with arguments and a result that JSON can hold."""

    _visits = itertools.count()

    def open(self, path, size=LAPTOP):
        self._resize(dict(zip(("width", "height"), size)))
        self._url = f"{Path(path).as_uri()}?{next(self._visits)}"  # a new address has no state from before
        self._go(self._url)
        self._settle()
        return self

    def _settle(self):
        """Wait for the page and for each font: Firefox's ``fonts.ready`` now and then never comes."""
        self.until(f'() => location.href === "{self._url}" && document.readyState === "complete"')
        self.run("() => Promise.all([...document.fonts].map((font) => font.load())).then(() => null)")

    def click(self, selector, text=""):
        x, y = self.run(
            """(selector, text) => {
              const item = [...document.querySelectorAll(selector)]
                .find((x) => x.getClientRects().length && x.textContent.includes(text));
              item.scrollIntoView({ block: "nearest", inline: "nearest" });
              const box = item.getBoundingClientRect();
              return [box.left + box.width / 2, box.top + Math.min(box.height / 2, 12)];
            }""",
            selector,
            text,
        )
        self.drag((x, y), (x, y))

    def choose(self, selector, value):
        self.run(
            """(selector, value) => {
              const menu = document.querySelector(selector);
              menu.value = value;
              menu.dispatchEvent(new Event("change", { bubbles: true }));
            }""",
            selector,
            value,
        )

    def text(self, selector):
        """What can be seen of the text in the elements that ``selector`` finds."""
        return self.run(
            """(selector) => [...document.querySelectorAll(selector)].flatMap((root) => {
              const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT), found = [];
              for (let last; walker.nextNode(); ) {
                const parent = walker.currentNode.parentElement;
                const line = parent.closest("text, math, p, li, td, th, h2, figcaption, div");
                if (!parent.getClientRects().length) continue;
                if (getComputedStyle(parent).visibility !== "visible") continue;
                found.push(line === last ? "" : " ", walker.currentNode.data);
                last = line;
              }
              return found;
            }).join("").replaceAll("−", "-").replace(/\\s+/g, " ").trim()""",
            selector,
        )

    def leave_and_return(self, elsewhere):
        """Go to another page, and press Back."""
        self.run("() => void addEventListener('unload', () => {})")  # so that the page is loaded anew
        self._go(Path(elsewhere).as_uri())
        self._back()
        self._settle()

    def until(self, condition):
        deadline = time.monotonic() + 30
        while not self.run(condition):
            assert time.monotonic() < deadline, condition
            time.sleep(0.05)


class Chromium(Browser):
    def __init__(self):
        if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
            pytest.skip("needs Chromium on PATH")
        self._driver = pytest.importorskip("playwright.sync_api").sync_playwright().start()
        offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        self._browser = self._driver.chromium.launch(executable_path=program, args=offline)
        self._page = self._browser.new_context(offline=True).new_page()
        self._page.add_init_script(f"({_WATCH})()")

    def _resize(self, size):
        self._page.set_viewport_size(size)

    def _go(self, url):
        self._page.goto(url)

    def _back(self):
        self._page.go_back()
        self._page.wait_for_function(f'location.href === "{self._url}"', polling=50)

    def run(self, function, *args):
        return self._page.evaluate(f"(args) => ({function})(...args)", list(args))

    def press(self, *keys):
        for key in keys:
            self._page.keyboard.press(key)

    def drag(self, start, end):
        mouse = self._page.mouse
        mouse.move(*start)
        mouse.down()
        mouse.move(*end)
        mouse.up()

    @contextmanager
    def printing(self):
        """Lay the page out for paper inside a ``with`` block."""
        self._page.emulate_media(media="print")
        try:
            yield
        finally:
            self._page.emulate_media(media="screen")

    def screenshot(self, path, whole=False):
        self._page.screenshot(path=path, full_page=whole)

    def close(self):
        self._browser.close()
        self._driver.stop()


class Firefox(Browser):
    """Driven over WebDriver BiDi, since Playwright needs a build of its own."""

    KEYS = {"Tab": 0x04, "Enter": 0x07, "Escape": 0x0C, "End": 0x10, "Home": 0x11}  # noqa: RUF012
    KEYS |= {"ArrowLeft": 0x12, "ArrowUp": 0x13, "ArrowRight": 0x14, "ArrowDown": 0x15}
    OFFLINE = {  # noqa: RUF012
        "network.dns.disabled": True,
        "network.proxy.type": 0,
        "network.captive-portal-service.enabled": False,
        "network.connectivity-service.enabled": False,
        "services.settings.server": "data:,#remote-settings-dummy/v1",
        "datareporting.policy.dataSubmissionEnabled": False,
        "app.normandy.enabled": False,
        "extensions.update.enabled": False,
        "media.gmp-manager.updateEnabled": False,
        "browser.region.network.url": "",
        "browser.startup.page": 0,
        "general.smoothScroll": False,
    }

    def __init__(self):
        if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
            pytest.skip("needs Firefox on PATH")
        connect = pytest.importorskip("websockets.sync.client").connect
        self._profile, self._ids = tempfile.TemporaryDirectory(ignore_cleanup_errors=True), itertools.count()
        folder = Path(self._profile.name)
        (folder / "user.js").write_text(
            "".join(f'user_pref("{name}", {json.dumps(x)});\n' for name, x in self.OFFLINE.items())
        )
        self._process = subprocess.Popen(
            [program, "--headless", "--no-remote", "--profile", folder, "--remote-debugging-port", "0"],
            env={"HOME": folder, "MOZ_DISABLE_NONLOCAL_CONNECTIONS": "1", "LANG": "C.UTF-8"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            announced, deadline = folder / "WebDriverBiDiServer.json", time.monotonic() + 120
            while not (announced.exists() and announced.stat().st_size):
                assert self._process.poll() is None and time.monotonic() < deadline, "Firefox did not start"
                time.sleep(0.1)
            port = json.loads(announced.read_text())["ws_port"]
            address, self._open = f"ws://127.0.0.1:{port}/session", ExitStack()
            self._socket = self._open.enter_context(
                connect(address, max_size=None, proxy=None, open_timeout=60)
            )
            self._send("session.new", capabilities={})
            self._send("script.addPreloadScript", functionDeclaration=_WATCH)
            self._tab = self._send("browsingContext.create", type="tab")["context"]
        except BaseException:
            self._process.kill()
            raise

    def _send(self, method, **params):
        number = next(self._ids)
        self._socket.send(json.dumps({"id": number, "method": method, "params": params}))
        while (answer := json.loads(self._socket.recv(120))).get("id") != number:
            pass
        assert answer["type"] == "success", answer
        return answer["result"]

    def _resize(self, size):
        self._send("browsingContext.setViewport", context=self._tab, viewport=size)

    def _go(self, url):
        self._send("browsingContext.navigate", context=self._tab, url=url, wait="complete")

    def _back(self):
        self._send("browsingContext.traverseHistory", context=self._tab, delta=-1)

    def run(self, function, *args):
        code = f"(async () => JSON.stringify((await ({function})(...{json.dumps(args)})) ?? null))()"
        found = self._send(
            "script.evaluate", expression=code, target={"context": self._tab}, awaitPromise=True
        )
        assert found["type"] == "success", found["exceptionDetails"]["text"]
        return json.loads(found["result"]["value"])

    def _act(self, kind, actions):
        source = {"type": kind, "id": kind, "actions": actions}
        self._send("input.performActions", context=self._tab, actions=[source])

    def press(self, *keys):
        codes = [chr(0xE000 + self.KEYS[key]) if key in self.KEYS else key for key in keys]
        self._act("key", [{"type": way, "value": code} for code in codes for way in ("keyDown", "keyUp")])

    def drag(self, start, end):
        there, on = ({"type": "pointerMove", "x": round(x), "y": round(y)} for x, y in (start, end))
        down, up = ({"type": way, "button": 0} for way in ("pointerDown", "pointerUp"))
        self._act("pointer", [there, down, on, up])

    def screenshot(self, path, whole=False):
        origin = "document" if whole else "viewport"
        found = self._send("browsingContext.captureScreenshot", context=self._tab, origin=origin)
        Path(path).write_bytes(base64.b64decode(found["data"]))

    def close(self):
        self._open.close()
        self._process.terminate()
        self._process.wait(60)
        self._profile.cleanup()
