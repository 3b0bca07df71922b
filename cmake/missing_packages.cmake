# Collects all that the build needs and can't find, so that one error names it all and says how to install it.

# ckpt_require(NAME FOUND [MINIMUM V] [VERSION V...] APT PACKAGE DNF PACKAGE [CONDA PACKAGE])
# FOUND names the variable that says whether it is there. VERSION is empty if that is not known.
function(ckpt_require name found)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "MINIMUM;APT;DNF;CONDA" VERSION)
  set_property(DIRECTORY APPEND PROPERTY ckpt_conda ${arg_CONDA})
  list(SORT arg_VERSION COMPARE NATURAL)
  list(POP_BACK arg_VERSION newest)
  if(newest MATCHES "^[0-9]" AND newest VERSION_LESS "${arg_MINIMUM}")
    string(APPEND name " ${arg_MINIMUM} or later (found ${newest})")
  elseif(${found})
    return()
  elseif(arg_MINIMUM)
    string(APPEND name " ${arg_MINIMUM} or later")
  endif()
  set_property(DIRECTORY APPEND PROPERTY ckpt_missing "${name}")
  set_property(DIRECTORY APPEND PROPERTY ckpt_apt ${arg_APT})
  set_property(DIRECTORY APPEND PROPERTY ckpt_dnf ${arg_DNF})
endfunction()

# Stops with an error if any call of ckpt_require failed, or if there are further problems in ARGN.
function(ckpt_report_missing_packages)
  foreach(list missing apt dnf conda)
    get_property(${list} DIRECTORY PROPERTY ckpt_${list})
  endforeach()
  set(paragraphs ${ARGN})
  if(missing)
    list(JOIN missing "\n  " missing)
    foreach(list apt dnf conda)
      list(JOIN ${list} " " ${list})
    endforeach()
    # CMake wraps every line that is not indented.
    string(CONCAT report
      "libckpt can't be built, because these are missing or too old:\n  ${missing}\n"
      "Install them with the line for your system: Debian or Ubuntu, Fedora, or a conda environment.\n"
      "  apt-get install ${apt}\n"
      "  dnf install ${dnf}\n"
      "  conda install -c conda-forge ${conda}\n"
      "The conda line needs no root, and also helps where the system's packages are too old. "
      "It names every package, because conda's compiler does not use the system's libraries.")
    if(SKBUILD)
      string(APPEND report "\nOr run ./dev wheel in a clone of libckpt. It builds a wheel without any of them.")
    endif()
    list(PREPEND paragraphs "${report}")
  endif()
  if(paragraphs)
    list(JOIN paragraphs "\n" text)
    message(FATAL_ERROR "${text}")
  endif()
endfunction()
