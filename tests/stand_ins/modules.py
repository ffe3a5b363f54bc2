from importlib.machinery import ModuleSpec
from types import ModuleType


def new_module(name, **attributes):
    """Returns a package with these attributes, which `import` and `find_spec` accept from `sys.modules`."""
    module = ModuleType(name)
    vars(module).update(attributes, __spec__=ModuleSpec(name, None, is_package=True))
    return module
