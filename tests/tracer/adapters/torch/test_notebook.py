from support import python_with_torch, write_script

import analysis


def test_a_cell_run_again_starts_a_new_run(tmp_path, finished, shared_daemon):
    script = write_script(
        tmp_path,
        '''
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        def cell(code):
            shell.run_cell(code).raise_error()
        cell("import tracer; tracer.configure(run='lab'); tracer.set_trace_level(1000); import torch; ids = []")
        build = """
        class Net(torch.nn.Linear): pass
        model, twin = Net(2, 2), Net(2, 2)
        """
        fit = """
        for _ in range(2):
            twin(model(torch.ones(2))).sum().backward()
        ids.append(tracer.current_run().id)
        """
        for code in (build + fit, fit, build, fit, "print(*ids)"):
            cell(code)
        ''',
    )
    first, continued, second = python_with_torch(script, env={"IPYTHONDIR": str(tmp_path)}).stdout.split()
    assert first == continued < second
    for run_id, steps in ((first, [0, 1, 2, 3]), (second, [0, 1])):
        run = analysis.open_run(shared_daemon.store, run=run_id)
        assert (run.name, run.info.state) == ("lab", "finished")
        assert list(run.values(nodes="Net", phase="backward").step) == list(run.steps().step) == steps
        assert {name.split(".")[0] for name in run.nodes().node} == {"Net", "Net@2"}
