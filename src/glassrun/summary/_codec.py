from glassrun.summary import _plain as codec
