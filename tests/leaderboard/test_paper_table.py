import itertools
import re
import shutil
import subprocess

import polars as pl
import pytest

import dotime

NAMES = [r"\input{x} & 5% #1_a $b^c ~", "[1] a|b\n<i>*c*</i>", '*β-VAE--λ `x` "q" é', "_a_ &lt;"]


@pytest.fixture(scope="module")
def board(demo):
    ones = demo.query("SELECT episode, 1 AS prediction FROM queries")
    runs = [dotime.evaluate("Mean", demo), dotime.evaluate("AR1", demo, in_sample=True)]
    runs += [dotime.score(ones, demo), dotime.evaluate(lambda _: 1 / 0, demo, on_error="record")]
    return dotime.compare(dict(zip(NAMES, runs, strict=True)))


@pytest.mark.slow
def test_markdown_keeps_names_as_text_and_marks_them(board):
    table, notes = dotime.format_table(board).split("\n\n")
    header, _, *rows = (
        [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in table.split("\n")
    )
    assert header == ["rank", "model", "scaled_mae", "difference", "win_rate", "n_failed"]
    assert {row[1] for row in rows} == {
        r"\\input{x} \& 5% \#1_a \$b^c \~ᵃ",
        r"\[1\] a\|b \<i\>\*c\*\</i\>‡",
        r"""\*β-VAE--λ \`x\` "q" é†""",
        r"\_a\_ \&lt;",
    }
    shown = [float(number) for number in re.findall(r"[\d.]+", rows[0][2])]
    assert shown == pytest.approx(board.row(0)[2:5], abs=0.005)
    assert all(note in notes for note in ("† Self-reported", "‡ In sample", "An unranked model"))


@pytest.mark.slow
def test_latex_keeps_names_as_text(board):
    text = dotime.format_table(board.drop("rank"), "latex")
    assert r"\textbackslash{}input\{x\} \& 5\%" in text
    assert r"\$b\textasciicircum{}c" in text
    assert "\n{}[1] a\\textbar{}b " in text
    assert "\n{}*$\\beta$-VAE-{}-$\\lambda$" in text


needs_latex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")


def compiled(folder, tables, size=10):
    """The log of an article that holds these tables."""
    body = "".join(
        rf"\noindent {dotime.format_table(table, 'latex')}\clearpage" for table in tables
    )
    opening = rf"\documentclass[{size}pt]{{article}}\usepackage{{booktabs}}\begin{{document}}"
    (folder / "t.tex").write_text(opening + body + r"\end{document}", encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "t.tex"]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return (folder / "t.log").read_text(errors="replace")


@pytest.fixture(scope="module")
def three_suites(demo, tmp_path_factory):
    names = ("dot-Continuous-v9", "dot-Identifiability-v9", "dot-RegimeSwitch-v9")
    suites = [
        demo[start : start + 30].save(tmp_path_factory.mktemp("s") / "s", name=name)
        for start, name in zip((0, 30, 60), names, strict=True)
    ]
    runs = [dotime.evaluate(model, suite) for model in ("Mean", "AR1") for suite in suites]
    for seed, suite in itertools.product(range(3), suites):
        guesses = suite.query(f"SELECT episode, y_true + 0.{seed + 2} AS prediction FROM queries")
        runs.append(dotime.score(guesses, suite, name="Causal Transformer", seed=seed))
    return runs


@pytest.mark.slow
@needs_latex
def test_every_character_compiles(board, tmp_path):
    codes = [*range(0x250), *range(0x300, 0x460), *range(0x1E00, 0x2300), 0x6A21, 0x1F600, 0xFFFF]
    signs = pl.DataFrame({"[x]": [f"a{chr(code)}" for code in codes], "n": -1.5e9})
    log = compiled(tmp_path, [board.drop("rank"), *signs.iter_slices(500)])
    assert "Missing character" not in log


def test_letters_that_the_default_font_lacks_keep_their_shapes():
    text = dotime.format_table(pl.DataFrame({"name": ["ą", "ð", "ς", "ệ", "模"]}), "latex")
    for command in (r"{\k}{a}", r"{\dh}", r"$\varsigma$", r"\^{\d{e}}", r"\dotimechar{模}{6A21}"):
        assert command in text


@pytest.mark.slow
@needs_latex
@pytest.mark.parametrize("size", [10, 12])
def test_latex_fits_an_articles_text(three_suites, tmp_path, size):
    board = dotime.compare(three_suites)
    tables = [
        board,
        board.with_columns(model=pl.col("model") + "W" * 60, same_as=pl.lit("m" * 90)),
        dotime.compare(three_suites, by="structure", pairwise=True),
        three_suites[0].by("structure").head(1),
    ]
    assert r"Overfull \hbox" not in compiled(tmp_path, tables, size)


@pytest.mark.slow
def test_latex_has_readable_headers_and_the_best_in_bold(three_suites):
    board = dotime.compare(three_suites)
    text = dotime.format_table(board.drop("mean_rank", "win_rate"), "latex")
    assert r"\_" not in text.partition(r"\parbox")[0]
    assert dotime.format_table(board, "latex").count(r"\toprule") <= 2
    assert all(word in text for word in ("Skill", "Seeds", "SD"))
    bold = [float(number) for number in re.findall(r"\\textbf{([\d.]+)}", text)]
    assert bold == pytest.approx([board["skill"][0], *board.row(0)[-3:]], abs=0.001)


@pytest.mark.slow
def test_each_part_of_a_breakdown_has_its_own_best(three_suites):
    board = dotime.compare(three_suites[0], three_suites[3], by="structure")
    assert dotime.format_table(board, "latex").count(r"\textbf") == board["structure"].n_unique()


@pytest.mark.slow
def test_what_a_model_was_shown_is_marked_and_said_once_if_shared(demo):
    short = demo[:9].with_inputs(history=3)
    runs = [dotime.evaluate("AR1", short.with_inputs(history=3, graph=False))]
    runs += [dotime.evaluate("Zero", short, observed_future=True), dotime.evaluate("VARX", short)]
    text = dotime.format_table(dotime.compare(runs))
    assert "Every model saw only the last 3 rows of history." in text
    for model, sentence in (("AR1", "Saw neither the graph"), ("Zero", "Saw the observational f")):
        sign = re.search(rf"{model}(\S)", text)[1]
        assert f"{sign} {sentence}" in text
    assert "VARX " in text


def test_a_raw_errors_interval_is_never_shown_without_a_word(demo):
    runs = [dotime.evaluate(name, demo[:9]) for name in ("Mean", "AR1")]
    table = dotime.format_table(dotime.compare(runs, metric="rmse"))
    assert "[" not in table
    assert "No intervals" in table
    assert "too narrow" in dotime.format_table(
        dotime.evaluate("AR1", demo).by("structure")["rmse", "rmse_ci_low", "rmse_ci_high"]
    )


def test_a_column_named_like_a_pattern_is_a_column():
    table = pl.DataFrame({"*": ["x"], "^a.*$": [1.5], "^a.*$_ci_low": 1.0, "^a.*$_ci_high": 2.0})
    assert r"| x | 1.500 [1.000, 2.000] |" in re.sub(" +", " ", dotime.format_table(table))


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"x": [1.5, 2.0, None]}, ["1.5", "2.0", "\N{EN DASH}"]),
        ({"x": [0.51234, 0.00001234, 3.3e9]}, ["0.512", "1.23e\N{MINUS SIGN}05", "3.30e+09"]),
        ({"x": [1.23456], "x_ci_low": 1.2341, "x_ci_high": 1.2359}, ["1.2346 [1.2341, 1.2359]"]),
        ({"x": [0.25], "ci_low": -0.0001, "ci_high": 0.5}, ["0.250 [\N{MINUS SIGN}0.000, 0.500]"]),
    ],
)
def test_digits_follow_the_values_and_their_intervals(columns, expected):
    lines = dotime.format_table(pl.DataFrame(columns)).split("\n\n")[0].splitlines()
    assert [line.strip("| ") for line in lines[2:]] == expected
