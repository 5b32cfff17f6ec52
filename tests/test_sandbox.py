"""A prediction changes no file and reports to no service, and the task cannot tell."""

import hashlib
import http.server
import json
import random
import shutil
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from support import DATA, printed, trial_of, write


def state_of(folder):
    """Everything about each entry that a change could show in."""

    def state(path):
        found = path.lstat()
        digest = hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
        return found.st_mode, found.st_mtime_ns, found.st_ctime_ns, found.st_nlink, digest

    return {str(path): state(path) for path in [folder, *folder.rglob("*")]}


def predicted(source, **params):
    """Predicts a script in the working directory, and checks that nothing there has changed."""
    script = write("script.py", source)
    before = state_of(Path.cwd())
    outcome = trial_of("script", script=str(script), predict=True, **params)
    assert state_of(Path.cwd()) == before
    return outcome


def test_a_trainer_saves_prunes_and_logs_and_its_folder_stays_the_same(here):
    for name in ("out/checkpoint-0/model.safetensors", "out/checkpoint-2/optimizer.pt", "out/tokenizer.json", "log"):
        write(name, "a month of training\n")
    write("beside.py", "")
    source = """
        import json, logging, os, beside, tokenizers, torch, transformers as t

        logging.getLogger("mine").addHandler(logging.FileHandler("log"))
        logging.getLogger("mine").warning("started")
        sizes = t.LlamaConfig(hidden_size=512, intermediate_size=512, num_hidden_layers=1, vocab_size=256)
        core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(0, 256, (8, 16))]
        settings = t.TrainingArguments(
            "out", max_steps=3, save_steps=1, save_total_limit=2, logging_nan_inf_filter=False, disable_tqdm=True
        )

        class Watch(t.TrainerCallback):
            def on_save(self, args, state, control, **_):
                if state.global_step == 3:
                    trainer.save_model()
                    t.AutoTokenizer.from_pretrained("out")
                    found = {name: sorted(os.listdir(name)) for name in ("out", "out/checkpoint-3")}
                    print(json.dumps(found | {"log": open("log").read()}))
                    raise SystemExit

        tokenizer = t.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="a")
        model = t.LlamaForCausalLM(sizes)
        trainer = t.Trainer(model, settings, train_dataset=rows, processing_class=tokenizer, callbacks=[Watch()])
        trainer.train()
    """
    seen = printed(predicted(source))
    assert [name for name in seen["out"] if name.startswith("checkpoint")] == ["checkpoint-2", "checkpoint-3"]
    assert {"model.safetensors", "optimizer.pt", "rng_state.pth", "tokenizer.json"} <= set(seen["out/checkpoint-3"])
    assert seen["log"] == "a month of training\nstarted\n"


def furnish(folder):
    for name in ("a/a/a", "a/b", "b/a", "c"):
        write(folder / name, name)
    (folder / "a/c").symlink_to("../b")
    (folder / "b/b").symlink_to("../c")
    (folder / "b/c").symlink_to("nowhere")


@pytest.mark.parametrize("seed", range(4))
def test_random_calls_on_files_end_as_they_really_would(here, tmp_path_factory, seed):
    furnish(here / "work")
    real = tmp_path_factory.mktemp("real")
    furnish(real / "work")
    shutil.copy(DATA / "file_calls.py", "script.py")
    arguments = str(random.Random(seed).randrange(2**30))
    expected = subprocess.check_output([sys.executable, here / "script.py", arguments], cwd=real)
    assert printed(predicted(Path("script.py").read_text(), args=arguments)) == json.loads(expected)


def test_native_writers_and_readers_meet_in_the_overlay(here):
    for name in ("t.pt", "t.safetensors", "n.safetensors", "t.parquet", "p.parquet", "vocab.json", "jit.pt", "é.pt"):
        write(name, "precious")
    with sqlite3.connect("runs.db") as database:
        database.execute("create table runs as select 1 as n")
    database.close()
    source = """
        import json, sqlite3, numpy, polars, pyarrow, pyarrow.parquet, safetensors.numpy, safetensors.torch
        import os, shutil, tempfile, tokenizers, torch

        torch.save(torch.arange(3), "t.pt")
        torch.jit._script.script(torch.nn.ReLU()).save("jit.pt")
        torch.jit._serialization.save(torch.jit._trace.trace(torch.nn.ReLU(), torch.ones(1)), "jit.pt")
        numpy.savetxt("n.txt", [0, 1, 2])
        with tempfile.NamedTemporaryFile(dir="."):
            os.replace(shutil.copy("n.txt", "moved"), tempfile.mkdtemp() + "/moved")
        mixed = {"real": torch.arange(3), "traced": torch.empty(2, 5, device="cuda", dtype=torch.bfloat16)}
        mixed["known"] = torch.arange(3, device="cuda")
        safetensors.torch.save_file(mixed, "t.safetensors")
        safetensors.numpy.save_file({"n": numpy.arange(3)}, "n.safetensors")
        pyarrow.parquet.write_table(pyarrow.table({"n": [0, 1, 2]}), f"file://{os.getcwd()}/t.parquet")
        torch.save(torch.arange(3), "é.pt")
        with pyarrow.OSFile("new", "wb") as file:
            file.write(b"[0, 1, 2]")
        polars.DataFrame({"n": [0, 1, 2]}).write_parquet("p.parquet")
        tokenizers.models.WordLevel({"a": 0}, "a").save(".")
        with sqlite3.connect("runs.db") as database:
            database.execute("insert into runs values (2)")
        back = safetensors.torch.load_file("t.safetensors")
        print(json.dumps([
            torch.load("t.pt", mmap=True).tolist(),
            torch.load("é.pt").tolist(),
            json.load(open("new")),
            back["real"].tolist(),
            safetensors.torch.load(safetensors.torch.save(mixed))["known"].tolist(),
            numpy.loadtxt("n.txt").tolist(),
            polars.read_parquet("p.parquet")["n"].to_list(),
            safetensors.numpy.load_file("n.safetensors")["n"].tolist(),
            pyarrow.parquet.read_table("t.parquet")["n"].to_pylist(),
            list(back["traced"].shape),
            json.load(open("vocab.json")),
            sqlite3.connect("file:runs.db?mode=ro", uri=True).execute("select sum(n) from runs").fetchone(),
        ]))
    """
    assert printed(predicted(source)) == [*[[0, 1, 2]] * 9, [2, 5], {"a": 0}, [3]]


def test_a_checkpoint_takes_its_memory_again_when_it_is_loaded(here):
    torch.save({"old": torch.ones(2**18)}, "old.pt")
    source = """
        import json, torch

        weight = torch.nn.Parameter(torch.empty(2**20, device="cuda"))
        torch.save({"weight": weight, "tied": weight.detach()[1:], "step": torch.full([], 7, device="cuda")}, "last.pt")
        seen = []
        for name, where in [("last.pt", None), ("last.pt", "cpu"), ("old.pt", "cuda")]:
            before = torch.cuda.memory_allocated()
            state = torch.load(name, map_location=where)
            tensor = next(iter(state.values()))
            seen.append([torch.cuda.memory_allocated() - before, str(tensor.device), int(state.get("step", 0))])
            del state, tensor
        del weight
        print(json.dumps([*seen, torch.cuda.memory_allocated()]))
    """
    assert printed(predicted(source)) == [[2**22 + 512, "cuda:0", 7], [0, "cpu", 7], [2**20, "cuda:0", 0], 0]


def test_the_run_that_looks_past_an_oom_leaves_no_trace(here):
    write("lines", "first\n" * 5000 + "last\n")
    source = """
        import json, os, sys, torch

        own = os.path.join(sys.argv[1], "own")
        with open("lines", "rb", buffering=0) as lines, open("log", "w", buffering=1) as log:
            try:
                torch.empty(101 * 2**20, dtype=torch.uint8, device="cuda")
                lines.read()
                for file in (log, open("fitted", "w"), open(own, "w")):
                    print("fitted", file=file, flush=True)
                os.remove("lines")
                os.system("rm lines")
            except torch.OutOfMemoryError:
                print(json.dumps([len(lines.read()), open("log").read(), sorted(os.listdir()), os.path.exists(own)]))
    """
    outcome = predicted(source, args="{trial_dir}", memory_limit="101MiB")
    assert printed(outcome) == [30_005, "", ["lines", "log", "script.py"], False]


def test_what_cannot_be_intercepted_is_refused(here):
    write("kept", "precious")
    row = predicted("import io; io.FileIO('kept', 'w')").columns
    assert row["status"] == "error" and "would change kept" in row["error"]
    row = predicted("import polars; polars.DataFrame({'a': [1]}).write_parquet('.', partition_by='a')").columns
    assert row["status"] == "error" and "partitioned dataset" in row["error"]


def test_trackers_are_switched_off_whatever_the_script_asks_for(here):
    write("wandb/__init__.py", "def init(mode): return mode\ndef login(): raise ConnectionError")
    write("mlflow/__init__.py", "def set_tracking_uri(uri): return uri")
    source = """
        import json, os, mlflow
        from wandb import init, login

        login()
        print(json.dumps([init(mode="online"), os.environ["WANDB_MODE"], mlflow.set_tracking_uri("http://server")]))
    """
    *modes, address = printed(predicted(source))
    assert modes == ["disabled"] * 2 and address.startswith("sqlite:///")


@pytest.mark.parametrize("library", ["urllib", "httpx2", "asyncio"])
def test_a_server_is_read_from_and_never_posted_to(here, library):
    heard = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(self.command)
            self.send_response(204)
            self.end_headers()

        do_POST = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        source = {
            "urllib": f"from urllib.request import urlopen; urlopen('{address}'); urlopen('{address}', b'loss=1')",
            "httpx2": f"import httpx2; httpx2.get('{address}'); httpx2.post('{address}')",
            "asyncio": "import asyncio, httpx2\n"
            f"for method in ('GET', 'POST'): asyncio.run(httpx2.AsyncClient().request(method, '{address}'))",
        }[library]
        row = predicted(source).columns
        server.shutdown()
    assert (heard, row["status"]) == (["GET"], "error")
    assert "sends a POST to 127.0.0.1" in row["error"]
