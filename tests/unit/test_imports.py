"""import-linter holds the layers. This holds what it leaves out: circles within one."""

import grimp


def test_no_module_imports_itself_through_others():
    """Imports under TYPE_CHECKING and inside functions count too."""
    graph = grimp.build_graph("greentrain", "greentrain_exporters", cache_dir=None)
    upstream = {module: graph.find_upstream_modules(module) for module in graph.modules}
    in_a_circle = [
        (module, imported)
        for module in sorted(graph.modules)
        for imported in graph.find_modules_directly_imported_by(module)
        if module in upstream[imported]
    ]
    assert in_a_circle == []
