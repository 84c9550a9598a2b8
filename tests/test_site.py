"""The manual's links work in the repository, and its site has every page and every public name."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import dotime
from manual.references import pages as generated_pages
from tests.support import ROOT
from tests.test_help import PUBLIC

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
API_PAGE = ROOT / "docs" / "reference" / "api.md"
MODULES = (dotime, dotime.baselines, dotime.benchmarks, dotime.interfere, dotime.schemas)
API_ANCHORS = {f"{module.__name__}.{name}" for module in MODULES for name in module.__all__} | {
    name for name, thing in PUBLIC.items() if not thing.__doc__.startswith("For dotime's own use")
}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    if page == API_PAGE:
        names = API_ANCHORS
    elif page.name == "changelog.md":
        return anchors(ROOT / "CHANGELOG.md")
    else:
        names = set()
    headings = re.findall(r"(?m)^#+ (.*)", prose(page).lower())
    return names | {re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings}


def test_the_generated_pages_are_current():
    """If this fails, run: python -m manual.references"""
    for path, text in generated_pages().items():
        assert path.read_text() == text


@each_page
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        path = (page.parent / target).resolve() if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"
        if ROOT / "docs" in page.parents:
            assert ROOT / "docs" in path.parents, f"{target} is not a part of the site"


@each_page
def test_a_list_or_table_follows_a_blank_line(page):
    """GitHub does not need one, but without it the site runs the list into the paragraph above."""
    lines = page.read_text().splitlines()
    for token in MarkdownIt().enable("table").parse(page.read_text()):
        if token.type in ("bullet_list_open", "ordered_list_open", "table_open"):
            above = lines[token.map[0] - 1]
            assert token.level or not above or above.startswith("#"), above


@each_page
def test_no_page_installs_the_reference_loader_by_mistake(page):
    assert "pip install dotime" not in page.read_text()


def build(folder):
    command = [Path(sys.executable).with_name("zensical"), "build", "--strict"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.fixture
def project(tmp_path):
    pytest.importorskip("zensical")
    for name in ("docs", "manual", "src"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("CHANGELOG.md", "mkdocs.yml"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


@pytest.mark.slow
def test_the_site_has_every_public_name_and_page_and_loads_nothing_from_elsewhere(project):
    built = build(project)
    assert built.returncode == 0, built.stdout + built.stderr
    api = (project / "site/reference/api.html").read_text()
    assert API_ANCHORS - set(re.findall(r'id="([^"]+)"', api)) == set()
    assert "&gt;&gt;&gt; </span>" in api  # the examples are shown as code
    home = (project / "site/index.html").read_text()
    for page in (project / "docs").rglob("*.md"):
        name = page.relative_to(project / "docs").with_suffix(".html")
        assert f'{name}"' in home, f"{name} is not in the navigation"
        html = (project / "site" / name).read_text()
        assert not re.search(r'<(script|link|img)\b[^>]*(src|href)="(https?:)?//', html)

    # The strict build does not check the links of the changelog, which it includes from outside.
    changelog = (project / "site/changelog.html").read_text()
    assert dotime.__version__ in changelog
    for target in re.findall(r'<a href="(?!http)([^"#]+)', changelog):
        assert (project / "site" / target).exists(), target


@pytest.mark.slow
def test_a_broken_anchor_fails_the_build(project):
    (project / "docs/index.md").write_text("# Home\n\n[a](reference/api.md#dotime.nothing)\n")
    built = build(project)
    assert built.returncode != 0
    assert "anchor does not exist" in built.stdout + built.stderr
