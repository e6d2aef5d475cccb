"""What the manual points to exists: pages, headings, files, and rlx's names."""

import posixpath
import re
import unittest

from pages import ROOT, pages, prose

FOLDERS = [".ci", "cmake", "compat", "docs", "examples", "include", "perf", "python", "scripts"]
FOLDERS += ["src", "tests", "tools"]
SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".py", ".sh")
# Other projects' files, and the reader's.
FOREIGN = {"nccl.h", "nccl_device.h", "app.c", "file.cu", "llama.cpp", "train.py", "tour.c"}
FOREIGN |= {"signal.h", "stdio.h", "stdlib.h"}

NAME = re.compile(r"(?:\b|(?<=-D))(?:rlx[A-Z]|RLX_[A-Z]|SIMGPU_[A-Z])\w*")
# These pass any option on to UCX.
OPEN_ENDED = "RLX_UCX_"


def read(*patterns):
    return "\n".join(path.read_text("utf-8") for glob in patterns for path in ROOT.glob(glob))


def defined_names():
    headers = re.sub(r"/\*.*?\*/", "", read("include/rlx/*.h"), flags=re.S)
    variables = re.findall(r'"(\w+)"', read("src/base/settings.c", "tests/simgpu/**/*.[ch]pp"))
    options = re.findall(
        r"(?:option|set|find_path)\((\w+)", read("cmake/*.cmake", "src/**/*.cmake")
    )
    return {*NAME.findall(headers), *variables, *options}


def anchors(text):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(text), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page, manual):
    for link in re.findall(r"\]\((?!https?:)([^)]*)\)", prose(manual[page])):
        path, _, anchor = link.partition("#")
        target = posixpath.normpath(posixpath.join(posixpath.dirname(page), path)) if path else page
        if anchor not in {"", *anchors(manual.get(target, ""))} or not (ROOT / target).exists():
            yield link


def unknown_names(text, defined):
    return {n for n in NAME.findall(text) if n not in defined and not n.startswith(OPEN_ENDED)}


def missing_files(text, files):
    """A source may be named by the end of its path, as in `host/api/group.c`."""
    for word in re.findall(r"(?<![\w./$*-])\.?\w[\w./-]*[\w/](?![\w/*{-])", text):
        rooted = "/" in word and word.split("/")[0] in FOLDERS
        ours = (rooted or word.endswith(SOURCE_SUFFIXES)) and word not in FOREIGN
        if ours and not any(path.endswith("/" + word.rstrip("/")) for path in files):
            yield word


def project_files():
    tops = [ROOT / folder for folder in FOLDERS]
    return [f"/{path.relative_to(ROOT)}" for top in tops for path in [top, *top.rglob("*")]]


class TextTest(unittest.TestCase):
    maxDiff = None

    def none_in_any_page(self, find):
        found = [f"{page}: {what}" for page, text in pages().items() for what in find(page, text)]
        self.assertEqual(found, [])

    def test_links(self):
        manual = pages()
        self.none_in_any_page(lambda page, _: broken_links(page, manual))

    def test_names(self):
        defined = defined_names()
        self.none_in_any_page(lambda _, text: unknown_names(text, defined))

    def test_files(self):
        files = project_files()
        self.none_in_any_page(lambda _, text: missing_files(text, files))

    def test_fences_are_closed(self):
        self.none_in_any_page(lambda _, text: re.findall("```.*", prose(text)))

    def test_every_page_and_example_is_listed(self):
        manual = pages()
        for page in manual.keys() - {"README.md"}:
            self.assertIn(f"]({page})", manual["README.md"].partition("## Manual")[2])
        for example in (ROOT / "examples").glob("*.c*"):
            self.assertIn(f"](../examples/{example.name})", manual["docs/api.md"])

    def test_the_checks_themselves(self):
        text = "# A `b`, c\n[1](#a-b-c) [2](#d) [3](../README.md) [4](gone.md)"
        found = list(broken_links("docs/api.md", {"docs/api.md": text}))
        self.assertEqual(found, ["#d", "gone.md"])

        text = "`rlxSend` rlxGone RLX_ALGO=1 RLX_GONE -DRLX_WERROR -DRLX_LOST RLX_*"
        self.assertEqual(unknown_names(text, defined_names()), {"rlxGone", "RLX_GONE", "RLX_LOST"})

        text = "`scripts/test` `scripts/gone`, <rlx/rlx.h> and `algos/gone.c`. build/perf/x"
        found = list(missing_files(text, project_files()))
        self.assertEqual(found, ["scripts/gone", "algos/gone.c"])


if __name__ == "__main__":
    unittest.main()
