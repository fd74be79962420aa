"""XML parsing without entity expansion, and lookups that ignore namespaces and letter case."""

from lxml import etree

from detlab_pipelines.errors import FileError
from detlab_pipelines.formats.files import read_bytes

type Element = etree._Element


def parse_xml(path: str, root_tag: str, format_name: str) -> Element:
    parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(read_bytes(path).lstrip(), parser)
    except etree.XMLSyntaxError as error:
        raise FileError(path, f"is not valid XML: {error.msg}") from error
    if next(root.iter(etree.Entity), None) is not None:
        raise FileError(path, "uses XML entities, which are never expanded. Write their text out.")
    if get_tag(root) != root_tag:
        raise FileError(path, f"is not a {format_name} annotation: its root is <{get_tag(root)}>")
    return root


def get_tag(element: Element) -> str:
    return str(element.tag).rpartition("}")[2].lower()


def find_children(element: Element | None, tag: str) -> list[Element]:
    """Return only direct children named `tag`: a VOC person's <part> has a separate name and box."""
    return [] if element is None else [child for child in element if get_tag(child) == tag]


def find_child(element: Element | None, tag: str) -> Element | None:
    return next(iter(find_children(element, tag)), None)


def get_fields(element: Element | None) -> dict[str, str]:
    return {} if element is None else {get_tag(child): (child.text or "").strip() for child in element}
