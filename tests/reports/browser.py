"""Headless Chromium, driven over a pipe. It can resolve no host."""

import json
import os
import subprocess

_FLAGS = [
    *("--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    *("--host-resolver-rules=MAP * ~NOTFOUND", "--window-size=1360,1000"),
    # Keeps a sandboxed frame in the page's own process, where `run` can reach it.
    "--disable-features=IsolateSandboxedIframes",
    "--remote-debugging-pipe",
]


class Browser:
    def __init__(self, profile):
        # Chromium wants the pipe on descriptors 3 and 4. The limit turns a hang into a failure.
        launch = 'exec timeout 300 chromium "$@" 3<&0 4>&1 >/dev/null 2>&1'
        self._process = subprocess.Popen(
            ["sh", "-c", launch, "sh", *_FLAGS, f"--user-data-dir={profile}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._unread, self._session, self._events = b"", {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def close(self):
        self._process.stdin.close()
        self._process.wait()
        self._process.stdout.close()

    def call(self, method, **parameters):
        message = {"id": 1, "method": method, "params": parameters, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while "id" not in (answer := self._read()):
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def open(self, path):
        self._events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self._seen("Page.loadEventFired"):
            self._read()

    def run(self, script):
        """The script's value, in the innermost frame."""
        context = self._seen("Runtime.executionContextCreated")[-1]["context"]["id"]
        answer = self.call(
            "Runtime.evaluate", expression=script, contextId=context, returnByValue=True
        )
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        return self.run(f"[...document.querySelectorAll({selector!r})].map(x => x.textContent)")

    def click(self, selector, across=0.5, down=0.5):
        """With the mouse, at those shares of the element's width and height."""
        box = self.run(
            f"{{const node = document.querySelector({selector!r});"
            "node.scrollIntoView({block: 'center'}); node.getBoundingClientRect().toJSON()}"
        )
        place = {"x": box["x"] + across * box["width"], "y": box["y"] + down * box["height"]}
        self.call("Input.dispatchMouseEvent", type="mouseMoved", **place)
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)

    def tip(self, selector, across=0.5, down=0.5):
        self.click(selector, across, down)
        return self.texts("#tip:not([hidden])")[0]

    def centres(self, selector, within):
        """Of each element, as shares of the width and height of its parent that is `within`."""
        return self.run(
            f"[...document.querySelectorAll({selector!r})].map(node => {{"
            f"const [a, b] = [node, node.closest({within!r})].map(x => x.getBoundingClientRect());"
            "return [(a.x + a.width / 2 - b.x) / b.width, (a.y + a.height / 2 - b.y) / b.height]})"
        )

    def complaints(self):
        """Script errors, console errors, and requests other than for the page."""
        self.run("0")
        requests = self._seen("Network.requestWillBeSent")[1:]
        return [
            *self._seen("Runtime.exceptionThrown"),
            *self._seen("Log.entryAdded"),
            *(x for x in requests if not x["request"]["url"].startswith("data:")),
        ]

    def _seen(self, method):
        return [each["params"] for each in self._events if each.get("method") == method]

    def _read(self):
        while b"\0" not in self._unread:
            chunk = os.read(self._process.stdout.fileno(), 1 << 20)
            assert chunk, "Chromium has ended"
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        self._events.append(json.loads(message))
        return self._events[-1]
