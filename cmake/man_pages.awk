# Doxygen makes a manual page of each group, and the headers have none. This filter of its input puts
# each call in a group of its own, and the rest of a header, with its opening comment, in another.

function begin_group(name, summary, text) {
    gsub(/<rlx/, "\\<rlx", text)
    printf "/** \\defgroup %s %s\n%s\n@{ */\n", name, first_sentence(summary), text
}

function without_marks(comment) {
    sub(/^\/\*+ /, "", comment)
    sub(/ *\*\/\n$/, "", comment)
    gsub(/\n \* ?/, "\n", comment)
    return comment
}

function first_sentence(text) {
    gsub(/\n/, " ", text)
    gsub(/^rlx: |`/, "", text)
    sub(/[.:;]( .*)?$/, "", text)
    return text
}

/^\/\*/ { comment = ""; in_comment = 1 }

in_comment {
    comment = comment $0 "\n"
    if (!/\*\/$/)
        next
    in_comment = 0
    if (!header) {
        header = FILENAME
        sub(/.*\//, "", header)
        page = header == "rlx.h" ? "rlx" : "rlx_" substr(header, 1, length(header) - 2)
        text = without_marks(comment)
        begin_group(page, text, "\\verbatim\n" text "\n\\endverbatim")
    } else if (comment ~ /^\/\*\*/) {
        documentation = comment
    } else { # A plain comment heads a section, and a sentence in it holds for all of its calls.
        section = comment ~ /\./ ? without_marks(comment) : ""
    }
    next
}

/^(RLX_API|static inline) / {
    declaration = $0
    while (declaration !~ /\);?$/ && (getline line) > 0)
        declaration = declaration "\n" line
    if (/^static/) # Its body is left out, and so is a helper, which has no documentation.
        while ((getline line) > 0 && line != "}")
            continue
    if (documentation) {
        match(declaration, /rlx[A-Za-z]+\(/)
        print "/** @} */"
        begin_group(substr(declaration, RSTART, RLENGTH - 1), without_marks(documentation),
                    (/^static/ ? "" : section) "\n\nInclude <rlx/" header "> and link with -lrlx. " \
                    page "(3) has the rules for all calls of that header.")
        sub(/^(RLX_API|static inline) /, "", declaration)
        gsub(/<rlx/, "\\<rlx", documentation)
        printf "%s%s;\n/** @} */\n/** \\addtogroup %s\n@{ */\n", documentation, declaration, page
    }
    documentation = ""
    next
}

{ print documentation $0; documentation = "" }

END { print "/** @} */" }
