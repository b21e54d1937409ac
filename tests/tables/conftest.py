import pytest


@pytest.fixture
def verdict(command, tmp_path):
    def run(frames, *flags, suffix=".csv"):
        paths = [tmp_path / f"{side}{suffix}" for side in "ab"]
        for path, frame in zip(paths, frames, strict=True):
            if isinstance(frame, str):
                path.write_text(frame, encoding="utf-8")
            else:
                frame.to_parquet(path) if suffix == ".parquet" else frame.to_csv(path, index=False)
        return command("test", *paths, *flags)

    return run
