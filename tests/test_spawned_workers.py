"""DataLoader workers of every start method share a prediction's sandbox and simulated GPU."""

import json
import os

import pytest
from support import both_ways, printed, rows, trial_of, write
from test_sandbox import predicted

from orchestrator.units import MIB

pytestmark = pytest.mark.usefixtures("here")

SCRIPT = """
    import json, multiprocessing, pathlib, sys, tempfile, torch

    CAPABILITY = torch.cuda.get_device_capability()

    class Rows(torch.utils.data.Dataset):
        def __init__(self, temp_directory):
            self.temp_directory = temp_directory

        def __len__(self):
            return 2

        def __getitem__(self, index):
            pathlib.Path("features.cache").write_text("overwritten")
            pathlib.Path(self.temp_directory, "from_worker").touch()
            return torch.tensor([int(pathlib.Path("prepared").read_text()), CAPABILITY[0]])

    if __name__ == "__main__":
        if sys.argv[1] != "default":
            multiprocessing.set_start_method(sys.argv[1])
        pathlib.Path("prepared").write_text("7")
        temp_directory = tempfile.mkdtemp()
        loader = torch.utils.data.DataLoader(Rows(temp_directory), num_workers=1, timeout=200)
        batch = list(loader)[0].tolist()
        files = [pathlib.Path("features.cache").read_text(), pathlib.Path(temp_directory, "from_worker").exists()]
        torch.empty(int(sys.argv[2]) * 2**20, dtype=torch.uint8, device="cuda")
        if sys.argv[2] != "0":
            list(loader)
        print(json.dumps([batch, *files]))
"""


@pytest.mark.parametrize("start_method", ["default", "fork", "forkserver", "spawn"])
def test_a_worker_reads_and_writes_the_overlay(start_method):
    write("features.cache", "original")
    outcome = predicted(SCRIPT, args=f"{start_method} 0", card="l4")
    assert printed(outcome) == [[[7, 8]], "overwritten", True]
    assert "the task started" not in outcome.columns["warnings"]


def test_workers_start_again_in_the_run_that_continues_after_an_oom():
    outcome = predicted(SCRIPT, args="forkserver 100", memory_limit="64MiB")
    assert (outcome.status, outcome.columns["needed_bytes"]) == ("oom", 100 * MIB)


def test_an_allocation_in_a_spawned_worker_is_an_error():
    source = """
        import multiprocessing, sys, torch

        def allocate():
            torch.ones(8, device="cuda")

        if __name__ == "__main__":
            worker = multiprocessing.get_context("spawn").Process(target=allocate)
            worker.start()
            worker.join()
            assert worker.exitcode == 0
    """
    outcome = predicted(source)
    assert outcome.status == "error" and "a worker process allocates GPU memory" in outcome.columns["warnings"]


def test_a_worker_reports_its_module_level_allocation_and_its_programs_under_a_long_tmpdir(tmp_path_factory):
    source = """
        import os, torch

        MEAN = torch.zeros(4, device="cuda")

        def collate(rows):
            return os.system("cp script.py copy")

        if __name__ == "__main__":
            torch.multiprocessing.set_start_method("forkserver")
            list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=collate))
    """
    write("script.py", source)
    [row] = rows("predict", "script", "script=script.py", env={"TMPDIR": str(tmp_path_factory.mktemp("t" * 25))})
    assert row["status"] == "ok" and not os.path.exists("copy")
    assert "imports the script again and allocates" in row["warnings"] and "started cp" in row["warnings"]


@both_ways
def test_the_semaphores_of_a_stopped_script_are_unlinked(how):
    source = """
        import json, multiprocessing, os

        locks = [multiprocessing.get_context("spawn").Lock() for _ in range(2)]
        paths = [f"/dev/shm/sem.{lock._semlock.name[1:]}" for lock in locks]
        print(json.dumps([path for path in paths if os.path.exists(path)]), flush=True)
        os._exit(3)
    """
    outcome = trial_of("script", script=str(write("script.py", source)), **how)
    paths = json.loads(outcome.log)
    assert len(paths) == 2 and not any(map(os.path.exists, paths))
