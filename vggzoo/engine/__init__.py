"""The one inference path: pictures of any size in, a layer's maps out."""
