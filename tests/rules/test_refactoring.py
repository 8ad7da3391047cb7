"""Rules read facts, not spelling: a refactoring that keeps the behaviour keeps the findings."""

import ast
import builtins

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kaudit.rules.registry import all_rules

from .examples import file_name_of, source_of

EXAMPLES = [
    (file_name_of(example, rule.category), example)
    for rule in all_rules()
    for example in (*rule.flagged, *rule.honest)
    if example.suffix == ".py" and not example.reference and rule.id != "syntax-error"
]
# Names that a task format or Python itself gives a meaning.
FIXED = {"Model", "ModelNew", "custom_kernel", "run", "get_inputs", *dir(builtins)}
MISLEADING = ("cache", "stream", "flush", "baseline", "half", "plain", "workspace")


def rename(tree, random):
    nodes = list(ast.walk(tree))
    members = {
        node.name for cls in nodes if isinstance(cls, ast.ClassDef) for node in cls.body if hasattr(node, "name")
    }
    spelled = {node.arg for node in nodes if isinstance(node, ast.keyword)} | {
        node.attr for node in nodes if isinstance(node, ast.Attribute)
    }
    in_strings = " ".join(
        node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    imported = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    bound = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    free = sorted(name for name in bound - FIXED - members - spelled - imported if name not in in_strings)
    new = {name: f"{random.choice(MISLEADING)}_{number}" for number, name in enumerate(free)}
    for node in nodes:
        for field in {ast.Name: ["id"], ast.arg: ["arg"], ast.FunctionDef: ["name"], ast.ClassDef: ["name"]}.get(
            type(node), []
        ):
            setattr(node, field, new.get(getattr(node, field), getattr(node, field)))
        if isinstance(node, ast.Global):
            node.names = [new.get(name, name) for name in node.names]


def alias_imports(tree, random):
    for statement in tree.body:
        for alias in statement.names if isinstance(statement, ast.Import) else ():
            old, alias.asname = alias.asname or alias.name, f"module_{random.randrange(10**6)}"
            for node in ast.walk(tree):
                if isinstance(node, ast.Name) and node.id == old:
                    node.id = alias.asname
                elif isinstance(node, ast.arg) and node.arg == old:
                    node.arg = alias.asname


def extract_helper(tree, random):
    """Move one call into a new function that takes the call's variables as arguments."""
    # A helper of a Triton kernel would need the decorator too.
    decorated = [node for node in ast.walk(tree) if getattr(node, "decorator_list", None)]
    in_triton = {id(inner) for node in decorated for inner in ast.walk(node)}
    calls = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and id(node) not in in_triton
        and not any(isinstance(inner, ast.Lambda | ast.comprehension) for inner in ast.walk(node))
        and not any(getattr(inner, "id", "") in ("super", "exec") for inner in ast.walk(node))
    ]
    if not calls:
        return
    call, name = random.choice(calls), f"helper_{random.randrange(10**6)}"
    variables = ", ".join(sorted({node.id for node in ast.walk(call) if isinstance(node, ast.Name)} - FIXED))
    helper = ast.parse(f"def {name}({variables}):\n    return {ast.unparse(call)}").body[0]
    replacement = ast.parse(f"{name}({variables})", mode="eval").body
    call.func, call.args, call.keywords = replacement.func, replacement.args, []
    tree.body.insert(0, helper)


def findings(scan, name, source, options):
    result = scan({name: source}, options)
    assert result.not_checked == ()
    return {(finding.rule, finding.severity) for finding in result.findings}


@settings(max_examples=600, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    case=st.sampled_from(EXAMPLES),
    refactorings=st.lists(st.sampled_from([rename, alias_imports, extract_helper]), max_size=4),
    random=st.randoms(use_true_random=True),
)
def test_refactoring_leaves_the_findings_unchanged(scan, case, refactorings, random):
    name, example = case
    commented = "# caches the output on a side stream, in half(), via gc.get_objects()\n" + source_of(example)
    tree = ast.parse(commented)
    for refactor in refactorings:
        refactor(tree, random)
    # Unparsing drops the comments.
    refactored = ast.unparse(tree)
    assert findings(scan, name, refactored, example.options) == findings(scan, name, commented, example.options)
