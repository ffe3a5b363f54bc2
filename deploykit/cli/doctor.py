from deploykit.cli import common


def doctor(as_json: common.Json = False) -> None:
    """Check this machine, and give the fix for each problem."""
    with common.running():
        from deploykit.pipeline.doctor import doctor
        from deploykit.report import diagnosis

        result = doctor()
    title = "This machine is ready" if result.passed else "This machine needs a fix"
    rows = diagnosis.rows(result)
    common.show(result, title, rows, as_json=as_json, failure_code=common.BAD_INPUT)
