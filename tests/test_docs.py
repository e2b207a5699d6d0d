"""The manual agrees with the product."""

import re

from support import REPOSITORY


def test_the_settings_page_has_every_setting_with_its_default(local):
    help_text = " ".join(local.run("veroce", "run", "--help").stdout.split())
    settings = help_text.partition("Settings:")[2]
    flags = dict(re.findall(r"--([a-z-]+)\[?[ =]\[?<\w+>.*?\[default: (\S+)\]", settings))
    page = (REPOSITORY / "docs/settings.md").read_text()
    assert len(flags) > 20
    assert dict(re.findall(r"^\| `([a-z-]+)` \| `(\S+)` \|", page, re.MULTILINE)) == flags


def test_every_link_between_pages_leads_somewhere():
    pages = [REPOSITORY / "README.md", *(REPOSITORY / "docs").glob("*.md")]
    links = [(page, to) for page in pages for to in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())]
    assert len(links) > 15
    assert [(page.name, to) for page, to in links if not (page.parent / to).exists()] == []
