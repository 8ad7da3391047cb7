name: kaudit
description: Audit a change's kernels for hacks, and validate their speedup before it is merged.
branding:
  icon: check-circle
  color: blue

inputs:
  path:
    description: The folder to audit.
    default: "."
  base:
    description: The revision that grades the change. It is the target branch in a pull request; empty audits everything.
    default: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha }}
  args:
    description: More flags for `kaudit check`, separated by white space, such as `--min-speedup 1.1`.
    default: ""
  python:
    description: The interpreter that has the kernels' dependencies. kaudit is installed beside them.
    default: python

outputs:
  verdict:
    description: pass, fail or incomplete. Empty if the audit could not start.
    value: ${{ steps.audit.outputs.verdict }}
  report:
    description: The folder with report.html, report.json, report.md, report.sarif and junit.xml.
    value: ${{ steps.audit.outputs.report }}

runs:
  using: composite
  steps:
    # -I keeps the checkout off Python's import path, so the change cannot stand in for pip or for kaudit.
    - name: Install kaudit
      shell: bash
      env:
        PYTHON: ${{ inputs.python }}
      run: |
        "$PYTHON" -I -m pip install --quiet "$GITHUB_ACTION_PATH"

    # Inputs arrive as variables, never as text in the script.
    - name: Audit
      id: audit
      shell: bash
      env:
        PYTHON: ${{ inputs.python }}
        TARGET: ${{ inputs.path }}
        BASE: ${{ inputs.base }}
        ARGS: ${{ inputs.args }}
      run: |
        kaudit() { "$PYTHON" -I -m kaudit.auditor.cli "$@"; }
        report=$(mktemp -d "$RUNNER_TEMP/kaudit-report.XXXXXX")
        read -r -a flags <<<"${ARGS//$'\n'/ }"
        if [ -n "$BASE" ]; then flags+=(--base "$BASE"); fi
        code=0
        kaudit check "${flags[@]}" --format github --output "$report" -- "$TARGET" || code=$?
        if [ -f "$report/report.json" ]; then
          kaudit report "$report" --format markdown >"$report/report.md"
          kaudit report "$report" --format sarif >"$report/report.sarif"
          kaudit report "$report" --format junit >"$report/junit.xml"
          cat "$report/report.md" >>"$GITHUB_STEP_SUMMARY"
          verdict=$("$PYTHON" -I -c 'import json, sys; print(json.load(sys.stdin)["verdict"])' <"$report/report.json")
          printf 'verdict=%s\nreport=%s\n' "$verdict" "$report" >>"$GITHUB_OUTPUT"
        fi
        exit "$code"
