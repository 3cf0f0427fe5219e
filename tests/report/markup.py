"""Reads a page as a browser would."""

import base64
from html.parser import HTMLParser


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.pieces = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.pieces.append(data)

    @property
    def text(self):
        return "".join(self.pieces)

    @property
    def tags(self):
        return {tag for tag, _ in self.elements}

    def values(self, attribute):
        return [attributes[attribute] for _, attributes in self.elements if attribute in attributes]

    @property
    def plots(self):
        return [base64.b64decode(source.partition(",")[2]).decode() for source in self.values("src")]
