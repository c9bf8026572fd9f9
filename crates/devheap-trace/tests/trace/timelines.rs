use devheap_trace::timeline::{Activity, Timeline};

const HEADER: &str = "event,id,start,end,offset\n";

#[test]
fn a_timeline_reads_the_same_however_it_was_saved() {
    for text in [
        "event,id,start,end,offset\nop,0,1.250,3.000,\nresident,7,0.082,3.000,256\n",
        "\u{feff}My run\r\n\r\nEvent;ID;Start;End;Offset\r\nOP;0;1,250;3;\r\n;;;;\r\nResident;7;0,082;3;256",
        "Event,ID,Start (µs),end_us,Offset (bytes)\nop,0,1.25,3,\nresident,7,0.082,3,256\n",
        ",end,start,id,event,offset\n0,3.0,1.25,0,op,\n1,3.0,8.2E-02,7,resident,256.0\n",
    ] {
        assert!(Timeline::starts_with(text.as_bytes()), "{text}");
        let timeline = Timeline::read(text.as_bytes()).unwrap();
        let spans = timeline.spans().iter();
        let spans = spans
            .map(|span| (span.activity, span.id, span.start.as_nanos(), span.end.as_nanos(), span.offset));
        assert!(
            spans.eq([(Activity::Resident, 7, 82, 3000, Some(256)), (Activity::Op, 0, 1250, 3000, None)]),
            "{text}"
        );
    }
    assert!(!Timeline::starts_with(b"action,id,size,stream\nalloc,1,8,0\n"));
}

#[test]
fn a_bad_row_is_refused_with_its_line_and_cause() {
    for (row, cause) in [
        ("kernel,0,1,2,", "unknown event \"kernel\""),
        ("op,0,2,1,", "before the start"),
        ("op,0,1,,", "the end is missing"),
        ("op,0,-1,2,", "start \"-1\" is not a time"),
        ("op,0,NaN,2,", "is not a time"),
        ("op,0,1,1e300,", "is not a time"),
        ("op,0,1,\"1,250.5\",", "is not a time"),
        ("op,0,999,\"1,250\",", "thousands or a fraction"),
        ("op,0,1.250,\"1250,5\",", "thousands or a fraction"),
        ("resident,0,1,2,-256", "is negative"),
    ] {
        let error = Timeline::read(format!("{HEADER}op,0,0,1,\n{row}\n").as_bytes()).unwrap_err();
        assert!(error.line() == Some(3) && error.to_string().contains(cause), "{row}: {error}");
    }
}
