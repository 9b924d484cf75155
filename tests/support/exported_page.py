"""An HTML export, taken apart without a browser."""

import json
from html.parser import HTMLParser


class ExportedPage(HTMLParser):
    def __init__(self, body):
        super().__init__()
        self.elements, self.texts = [], {}
        self.feed(body.decode())
        self.data = json.loads(self.texts["application/json"])

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.elements and data.strip():
            tag, attributes = self.elements[-1]
            key = attributes.get("type", tag)
            self.texts[key] = self.texts.get(key, "") + data

    def requests(self, route):
        return [response["params"] for response in self.data["responses"] if response["route"] == route]

    def answer(self, route, **params):
        return next(
            each["body"] for each in self.data["responses"] if (each["route"], each["params"]) == (route, params)
        )
