"""Reading the dashboard's pages without a browser."""

import html
import re

import requests


def http_session():
    session = requests.Session()
    session.trust_env = False  # no proxy
    return session


def words(response):
    """What a person would read."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def links(response):
    return [html.unescape(url) for url in re.findall(r'(?:href|src|action)="([^"]*)"', response.text)]


def form_of(response):
    return dict(re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', response.text))
