"""Parsing XML from strangers."""

from xml.etree.ElementTree import Element, ParseError, fromstring

import defusedxml.ElementTree

from detector.utils.files import MAX_SMALL_FILE_BYTES, read_limited


def parse_xml(path: str, limit: int = MAX_SMALL_FILE_BYTES) -> Element:
    content = read_limited(path, limit).lstrip()
    try:
        # Entities need a DTD. Nearly all files plainly have none, and those take the C parser.
        if b"<!" not in content and b"\0" not in content:
            return fromstring(content)
        return defusedxml.ElementTree.fromstring(content)
    except defusedxml.DefusedXmlException:
        raise ValueError("it declares XML entities, which are never expanded; remove them") from None
    except (ParseError, LookupError) as error:
        raise ValueError(f"it is not well-formed XML ({error})") from None
