lazy from hedgelens.backend.installer import install_patched_build


def build_llama_cpp() -> None:
    """Replace this environment's llama-cpp-python with the patched, exact build."""

    install_patched_build()
