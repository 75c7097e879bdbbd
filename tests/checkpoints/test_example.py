from examples import portable_checkpoint


def test_portable_checkpoint(tmp_path, capsys):
    portable_checkpoint.main(tmp_path)
    printed = capsys.readouterr().out
    assert "module.* -> * (9 keys)" in printed
    assert "Resuming after epoch 1." in printed
