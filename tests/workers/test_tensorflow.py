import gc
import sys


def test_the_quick_import_leaves_python_as_it_was(tf):
    assert gc.isenabled()
    assert None not in (module for name, module in sys.modules.items() if name.startswith("keras"))
