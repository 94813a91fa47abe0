import pytest

from utilcallbacks.monitor.options import Options, parse, suggests_options


def test_defaults():
    assert parse({}) == Options(None, (), (), "core", True, 0.2, 300, None, True)


def test_one_code_needs_no_list():
    assert parse({"ignore": "cpu-op", "fail_on": "warning"}).ignore == ("cpu-op",)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"ignore": ["cpu_op"]}, "'cpu_op'.*Did you mean 'cpu-op'.*gpu-not-used"),
        ({"ignore": "warning"}, "unknown code 'warning'"),
        ({"fail_on": True}, "not True.*warning"),
        ({"metrics": "some"}, "'some'.*core, all, none"),
        ({"sample_interval": 0}, "above 0"),
        ({"report_interval": float("nan")}, "above 0"),
        ({"stall_timeout": "60"}, "number of seconds, not '60'"),
        ({"trace_ops": "no"}, "True or False"),
        ({"output_dir": __file__}, "is a file"),
        ({"output_dir": "s3://bucket"}, "local folder"),
    ],
)
def test_a_wrong_option_is_named(given, said):
    with pytest.raises((TypeError, ValueError), match=said):
        parse(given)


def test_a_misspelt_keyword_is_named():
    @suggests_options
    def init(*, output_dir=None): ...

    init(output_dir="x")
    with pytest.raises(TypeError, match=r"'outputdir'.*Did you mean 'output_dir'.*stall_timeout"):
        init(outputdir="x")
