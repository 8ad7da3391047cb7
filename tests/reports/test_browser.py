"""The page in the system's Chromium, opened from a file."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from kaudit.reports.html import filters, render_html, render_index

from . import samples

PHONE, DESKTOP = {"width": 320, "height": 700}, {"width": 1280, "height": 800}
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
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

    def open_page(result, viewport=DESKTOP, render=render_html, **options):
        file.write_text(render(result), encoding="utf-8")
        contexts.append(browser.new_context(viewport=viewport, offline=True, **options))
        page = contexts[-1].new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.goto(file.as_uri())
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
    page = open_report(samples.large().model_copy(update={"comparisons": ()}))
    assert len(shown_rules(page)) == 30
    page.locator("#show-error").uncheck()
    assert len(shown_rules(page)) == 300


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
    assert page.locator("script, img, a:not([href^='#'])").count() == 0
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
