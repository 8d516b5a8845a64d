"""The cache files of earlier releases, which nothing reads and `clean` still deletes."""

# A pattern for their names, by the cache's folder.
OUTDATED = {
    "xla": r".*-[0-9a-f]{64}-(cache|atime)",
    "text": r"[0-9a-f]{24}\.lock",
    "native": r"[0-9a-f]{24}\.(so|lock|sha256)",
    "ascend": r"kernels-[0-9a-f]{16}\.(json|lock)",
}
