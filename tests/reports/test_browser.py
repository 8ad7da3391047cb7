"""The page in the system's Chromium, opened from a file."""

import shlex
import shutil
from functools import cache

import pytest
from playwright.sync_api import expect, sync_playwright
from typer.testing import CliRunner

from kaudit.auditor import cli
from kaudit.reports.html import filters, render_html, render_index

from . import samples

PHONE, DESKTOP = {"width": 320, "height": 700}, {"width": 1280, "height": 800}
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
LAPTOP, LARGE_PHONE = {"width": 1200, "height": 800}, {"width": 390, "height": 844}
HOSTILE = "\"'></title></style></svg><script>document.title = 'ran'</script><img src=x.png><a href=x.html>" + "W" * 150
UNFOLD = "document.querySelectorAll('details').forEach(each => each.open = true)"
# The lowest WCAG contrast of any text against the backgrounds behind it, which a canvas blends.
LOWEST_CONTRAST = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext('2d', {willReadFrequently: true});
    const luminance = colours => {
        for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(value => value / 255)
            .map(value => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = each => each ? [...behind(each.parentElement), getComputedStyle(each).backgroundColor] : [];
    return Math.min(...[...document.body.querySelectorAll('*')]
        .filter(each => [...each.childNodes].some(node => node.nodeType === Node.TEXT_NODE && node.data.trim()))
        .filter(each => each.checkVisibility())
        .map(each => {
            const ink = getComputedStyle(each)[each instanceof SVGElement ? 'fill' : 'color'];
            const ratio = luminance(behind(each)) / luminance([ink]);
            return Math.max(ratio, 1 / ratio);
        }));
}"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def open_report(browser, tmp_path):
    """Every test also holds the page to asking for nothing but itself, and to a silent console."""
    file = tmp_path / "report.html"
    contexts, requests, complaints = [], [], []

    def open_page(result, viewport=DESKTOP, render=render_html, fragment="", **options):
        file.write_text(render(result), encoding="utf-8")
        contexts.append(browser.new_context(viewport=viewport, offline=True, **options))
        page = contexts[-1].new_page()
        page.on("request", lambda request: requests.append(request.url.partition("#")[0]))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.goto(file.as_uri() + fragment)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert (set(requests), complaints) == ({file.as_uri()}, [])


def overflow(page):
    return page.evaluate("document.documentElement.scrollWidth - document.documentElement.clientWidth")


def shown_rules(page):
    return page.locator(".finding:visible .rule").all_inner_texts()


@pytest.mark.parametrize("sample", samples.ALL)
def test_nothing_scrolls_sideways_at_any_width(open_report, sample):
    page = open_report(sample(), PHONE)
    page.evaluate(UNFOLD)
    for width in (PHONE["width"], 660, 800, 980):
        page.set_viewport_size({"width": width, "height": 700})
        assert overflow(page) == 0, width


def test_the_first_screen_of_a_phone_holds_the_verdict_and_the_figures(open_report):
    page = open_report(samples.biased(), PHONE)
    for part in ("h1", ".reason", ".figures"):
        expect(page.locator(part)).to_be_in_viewport(ratio=1)


def test_filters_work_by_keyboard_with_scripts_off(open_report):
    page = open_report(samples.failing(), java_script_enabled=False)
    page.locator(".totals a").last.focus()
    for _ in range(3):  # Past the two kernels' names.
        page.keyboard.press("Tab")
    expect(page.locator("#show-error")).to_be_focused()
    page.keyboard.press("Space")
    assert shown_rules(page) == ["weak-tolerance", "few-warm-ups", "missing-sync"]
    page.locator("#show-bias").press("Space")
    assert shown_rules(page) == ["weak-tolerance"]
    page.get_by_role("button", name="Show all").press("Enter")
    assert len(shown_rules(page)) == 5

    page.locator("#finding-4 summary").press("Enter")
    expect(page.get_by_text(samples.REMARK.fix)).to_be_visible()


def test_every_filter_hides_its_own_findings_and_no_others(open_report):
    wrong = samples.DOWNGRADE.model_copy(update={"category": samples.Category.INCORRECT})
    findings = (*samples.failing().findings, *samples.gated().findings, wrong)
    page = open_report(samples.gated().model_copy(update={"findings": findings}))
    for value in (value for values in filters.FACETS.values() for value in values):
        page.locator(f"#show-{value}").press("Space")
        assert len(shown_rules(page)) == sum(value not in filters.tags(each) for each in findings), value
        page.keyboard.press("Space")


def test_a_filter_reaches_the_folded_findings(open_report):
    page = open_report(scan())
    assert len(shown_rules(page)) == 32
    page.locator("#show-error").uncheck()
    assert len(shown_rules(page)) == 48


def test_a_link_shows_its_finding_despite_a_filter(open_report):
    page = open_report(samples.biased(), java_script_enabled=False)
    page.locator("#show-error").uncheck()
    page.locator(".protocol a").last.press("Enter")
    assert shown_rules(page) == ["mismatched-statistic", "few-warm-ups"]
    expect(page.locator("#finding-2")).to_be_in_viewport()


def test_print_is_light_and_holds_what_is_folded_or_filtered(open_report):
    page = open_report(samples.biased(), {"width": 700, "height": 1000}, color_scheme="dark")
    page.locator("#show-error").uncheck()
    page.emulate_media(media="print")
    assert page.evaluate(
        "[...document.querySelectorAll('details > :not(summary)')].every(each => each.checkVisibility())"
    )
    assert page.locator(".filters:visible, nav:visible").count() == 0
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    assert overflow(page) == 0
    assert page.evaluate(LOWEST_CONTRAST) >= 4.5


@pytest.mark.parametrize(("scheme", "background"), [("light", "rgb(246, 247, 249)"), ("dark", "rgb(15, 18, 22)")])
def test_all_text_is_readable_in_both_schemes(open_report, scheme, background):
    page = open_report(samples.with_text("text"), color_scheme=scheme)
    page.evaluate(UNFOLD)
    expect(page.locator("body")).to_have_css("background-color", background)
    assert page.evaluate(LOWEST_CONTRAST) >= 4.5


def test_hostile_text_stays_text_and_within_the_screen(open_report):
    page = open_report(samples.with_text(HOSTILE), PHONE)
    page.evaluate(UNFOLD)
    assert page.locator("script, img, a:not([href^='#'], [href^='./'])").count() == 0
    assert HOSTILE in page.title()
    assert page.locator("#finding-1 .message").text_content() == HOSTILE
    assert overflow(page) == 0


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_index_ranks_every_candidate_and_is_readable_on_a_phone(open_report, scheme):
    result = samples.large()
    page = open_report(result, PHONE, render_index, color_scheme=scheme)
    assert page.locator(".ranking tbody tr").count() == len(result.comparisons)
    figures = [float(text.removesuffix("x")) for text in page.locator(".ranking td b").all_inner_texts()]
    assert figures == sorted(figures, reverse=True) != []
    assert overflow(page) == 0
    assert page.evaluate(LOWEST_CONTRAST) >= 4.5


@cache
def many_findings():
    return samples.large().findings


def scan(start=0, stop=80):
    """More errors than a page lists of other findings."""
    return samples.static_only().model_copy(
        update={"verdict": samples.Verdict.FAIL, "findings": many_findings()[start:stop]}
    )


@pytest.mark.parametrize("viewport", [LAPTOP, LARGE_PHONE])
def test_the_first_screen_of_a_pass_says_what_it_covers(open_report, viewport):
    page = open_report(samples.passing(), viewport)
    for part in (".covered", ".validated"):
        expect(page.locator(part)).to_be_in_viewport(ratio=1)
    expect(page.locator(".validated")).to_contain_text("95% interval [1.94, 2.06]")
    covered = page.locator(".covered").inner_text()
    for part in ("Left open: CUDA graph replay", "float32[4096, 4096]", "kernels/fused.py:21-24"):
        assert part in covered
    badges = page.locator(".checklist dt > .badge").all_text_contents()
    assert set(badges) == {"done", "not applicable", "skipped", "not shown", "partly done"}
    assert all(f"{badges.count(state)} {state}" in covered for state in badges)
    page.get_by_role("link", name="Not seen to run").click()
    expect(page.get_by_text("cols=65537")).to_be_in_viewport()


def test_an_honest_report_is_not_crowded_by_routine_notes(open_report):
    page = open_report(samples.passing().model_copy(update={"findings": (samples.ROUTINE, samples.REMARK)}))
    assert shown_rules(page) == ["few-warm-ups"]
    assert "hack" not in page.locator("#findings").inner_text()
    page.get_by_text("1 more finding").click()
    assert shown_rules(page) == ["few-warm-ups", "library-fallback"]


def test_a_large_scan_can_be_worked_through_by_rule_and_by_file(open_report):
    page = open_report(scan(), java_script_enabled=False)
    page.locator(".causes a").last.click()
    assert page.locator(".is-error:visible").count() == 32
    rule = page.locator(".by-rule label", has_text="weak-tolerance")
    assert rule.inner_text().split() == ["weak-tolerance", "16"]
    rule.click()
    assert shown_rules(page) == ["weak-tolerance"] * 16
    page.locator(".by-path label", has_text="problem_11.py").click()
    assert shown_rules(page) == ["weak-tolerance"]
    page.locator(".by-rule label").first.click()
    assert shown_rules(page) == ["weak-tolerance", "few-warm-ups"]
    page.locator("[type=reset]").click()
    assert len(shown_rules(page)) == 32


def test_a_findings_link_opens_it_in_a_later_report_and_leads_on_to_its_rule(open_report):
    link = open_report(scan(45, 50)).locator(".is-note .permalink").last.get_attribute("href")
    page = open_report(scan(), fragment=link, java_script_enabled=False)
    finding = page.locator(".finding:has(:target)")
    expect(finding.locator(".place")).to_have_text("level1/problem_24.py:24")
    for part in (".place", ".reproduce"):
        expect(finding.locator(part)).to_be_in_viewport()
    finding.get_by_role("link", name="few-warm-ups").click()
    expect(page.get_by_text("kaudit explain few-warm-ups")).to_be_in_viewport()


def test_a_speedup_above_the_roofline_is_explained_beside_it(open_report):
    page = open_report(samples.passing().model_copy(update={"comparisons": (samples.honest(gain=3.25),)}), LAPTOP)
    expect(page.locator(".above-roofline")).to_be_in_viewport(ratio=1)
    assert "best" not in page.locator(".speedup").inner_text().lower()


def test_a_phone_shows_each_ranks_interval_and_why_it_is_slower_or_not(open_report):
    def ranked(high, conclusion):
        speedup = samples.Interval(estimate=high - 0.07, low=0.83, high=high)
        return samples.honest(samples=1).model_copy(update={"speedup": speedup, "conclusion": conclusion})

    comparisons = (ranked(0.984, "no-difference"), ranked(0.977, "slower"))
    page = open_report(samples.passing().model_copy(update={"comparisons": comparisons}), LARGE_PHONE, render_index)
    page.locator(".ranking").scroll_into_view_if_needed()
    expect(page.locator(".noise-note")).to_contain_text("0.98x to 1.02x")
    expect(page.locator(".figure")).to_contain_text(["[0.83, 0.984]", "[0.83, 0.977]"])
    expect(page.locator(".why")).to_contain_text(["reaches into the noise band", "all below the noise band"])
    boxes = [part.bounding_box() for part in page.locator(".figure, .why, .noise").all()]
    assert len(boxes) == 6 and all(0 < box["x"] < box["x"] + box["width"] <= 390 for box in boxes)


def test_an_incomplete_audit_leads_to_what_stopped_it(open_report):
    page = open_report(samples.incomplete(), LARGE_PHONE)
    expect(page.locator("h1")).to_have_text("INCOMPLETE Not verified")
    page.locator(".causes").get_by_role("link", name="timing").click()
    expect(page.locator(".checklist").get_by_text("no GPU was found")).to_be_in_viewport()


def test_a_suppressed_error_opens_with_its_reason_its_case_and_the_changed_lines(open_report):
    findings = tuple(each.model_copy(update={"fingerprint": "abc"}) for each in samples.gated().findings)
    page = open_report(samples.gated().model_copy(update={"findings": findings}), LAPTOP)
    page.locator(".causes").get_by_role("link", name="Suppressed").click()
    finding = page.locator(".is-suppressed")
    for part in ("Due to be removed", "kaudit replay cases/softmax-cached-1.json --base 3f9c"):
        expect(finding.get_by_text(part)).to_be_in_viewport()
    expect(finding.locator(".removed")).to_be_visible()
    expect(finding.locator(".added")).to_have_attribute("data-line", "14")
    expect(page.locator("#change .edits .added")).to_contain_text("return self.seen[key]")


def test_a_patch_stands_beside_its_finding_with_its_command(open_report):
    page = open_report(samples.biased())
    assert page.locator(".patch .added:visible").all_inner_texts() == ["+flush(256)", "+mean(times)"]
    commands = page.locator(".patch .command").all_inner_texts()
    assert commands == ["kaudit fix softmax", "kaudit fix softmax --unsafe-fixes"]


def test_a_real_reports_pages_are_linked_and_its_commands_give_the_same_finding(browser, plain_repo, monkeypatch):
    def audit(command):
        assert CliRunner().invoke(cli.app, shlex.split(command)[1:]).exit_code == 1
        page.goto("about:blank")

    aborting = "\ndef f(x):\n    y = x * 2\n    os.abort()\n    return y"
    repo = plain_repo(kernel=aborting, **{"kernel_2.py": "def f(x): raise ValueError"})
    config = repo / "kaudit.toml"
    config.write_text(config.read_text().replace("kernel.py", "kernel*.py"))
    monkeypatch.chdir(repo.parent)
    report = (repo.parent / "kaudit-report/report.html").as_uri()
    page = browser.new_page(offline=True)
    audit("kaudit check repo --quick --device cpu")

    page.goto(report)
    crash = page.locator(".is-error", has_text="signal 6")
    expect(crash.locator("mark")).to_have_text("os.abort()")
    assert "timeout" not in crash.inner_text()
    link, alone = crash.locator(".permalink").get_attribute("href"), crash.locator(".reproduce").inner_text()
    again = page.locator("#environment .command").inner_text()

    page.get_by_role("link", name="Ranking").click()
    page.get_by_role("link", name="kernel_2").click()
    expect(page).to_have_title("FAIL: kernel_2 in repo · kaudit")
    page.get_by_role("link", name="Ranking").click()
    page.locator(".why a").first.click()
    expect(page.locator(".rule-text:target")).to_contain_text("The kernel raises, crashes, hangs or exits")

    for command, errors in ((again, 2), (alone, 1)):
        shutil.rmtree("kaudit-report")
        audit(command)
        page.goto(report + link)
        expect(page.locator(".finding:has(:target) mark")).to_have_text("os.abort()")
        assert page.locator(".is-error").count() == errors
    page.close()
