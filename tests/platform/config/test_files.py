import pytest

from detlab.config.files import read_yaml
from detlab.errors import UsageError

ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(30))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))
ALIAS_CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(100))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        pytest.param(
            "augment: &a\n  flip: *a\n", r"the alias \*a on line 2 refers to a value that contains it", id="map"
        ),
        pytest.param("decay_at: &a [1, [*a]]\n", r"the alias \*a on line 1 refers", id="list"),
        pytest.param("&a {<<: *a}\n", r"the alias \*a on line 1 refers", id="merge"),
        pytest.param(ALIAS_BOMB, "its aliases expand to more than 100,000 values", id="alias-bomb"),
        pytest.param(MERGE_BOMB, "its aliases expand to more than 100,000 values", id="merge-bomb"),
        pytest.param(ALIAS_CHAIN, "line 50 is nested more than 50 levels", id="alias-chain"),
        pytest.param("a: " + "[" * 2000 + "]" * 2000, "line 1 is nested more than 50 levels", id="nesting"),
        pytest.param("init: 2024-13-45\n", "a value cannot be converted", id="date"),
        pytest.param("ema: !!bool maybe\n", "a value cannot be converted", id="tag"),
    ],
)
def test_read_yaml_with_unbounded_or_invalid_value_names_file_and_cause(tmp_path, text, cause):
    (file := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(UsageError, match=f"config.yaml is not valid YAML: {cause}"):
        read_yaml(file)


def test_read_yaml_with_aliases_and_merge_keys_expands_them(tmp_path):
    (file := tmp_path / "config.yaml").write_text("a: &base {x: &n 1}\nb: {<<: *base, y: [*n, *base]}\n")
    assert read_yaml(file) == {"a": {"x": 1}, "b": {"x": 1, "y": [1, {"x": 1}]}}
