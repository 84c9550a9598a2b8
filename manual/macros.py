"""Put CHANGELOG.md into the site. Zensical loads this file for docs/changelog.md."""

from pathlib import Path

CHANGELOG = Path(__file__).parents[1] / "CHANGELOG.md"


def define_env(env):
    @env.macro
    def changelog():
        # Its links start at the root of the repository, and the site's start at docs/.
        return CHANGELOG.read_text(encoding="utf-8").replace("](docs/", "](")
